"""Ordinary uses of PyTorch's memory functions. They know nothing of subpool."""

import ctypes
import pickle
import threading

import pytest
import torch
from common import MIB, block, busy, history, live_blocks, pattern, room_for, stat
from torch.cuda import _memory_viz

torch.cuda.init()


@pytest.mark.parametrize("api", [torch.cuda, torch.accelerator], ids=["cuda", "accelerator"])
def test_allocated_reserved_and_their_peaks(api):
    api.reset_peak_memory_stats()
    allocated, reserved = api.memory_allocated(), api.memory_reserved()
    tensors = [block(1), block(100 * MIB)]
    assert api.memory_allocated() == allocated + 512 + 100 * MIB <= api.memory_reserved()
    del tensors
    api.empty_cache()
    assert (api.memory_allocated(), api.memory_reserved()) == (allocated, reserved)
    assert api.max_memory_allocated() == allocated + 512 + 100 * MIB <= api.max_memory_reserved()
    api.reset_peak_memory_stats()
    assert (api.max_memory_allocated(), api.max_memory_reserved()) == (allocated, reserved)


def test_accumulated_statistics():
    torch.cuda.reset_accumulated_memory_stats()
    for _ in range(3):
        block(40 * MIB), block(100)
        torch.cuda.empty_cache()
    assert stat("allocation.small_pool.freed") == stat("allocation.large_pool.allocated") == 3
    assert stat("requested_bytes.all.allocated") == 3 * (40 * MIB + 100)
    assert stat("reserved_bytes.all.allocated") == stat("reserved_bytes.all.freed") >= 120 * MIB
    assert stat("num_device_alloc") == stat("num_device_free") >= 3
    torch.cuda.reset_accumulated_memory_stats()
    assert stat("reserved_bytes.all.freed") == stat("num_device_alloc") == 0


def test_the_snapshot_agrees_with_the_statistics():
    tensors = [block(size) for size in (1, 700, 40_000, 900_000, 3 * MIB, 50 * MIB) * 3]
    del tensors[::4]
    segments = torch.cuda.memory_snapshot()
    assert {tensor.data_ptr() for tensor in tensors} <= live_blocks(segments).keys()
    for kind in ("small", "large"):
        for field, name in (("total_size", "reserved"), ("allocated_size", "allocated")):
            total = sum(each[field] for each in segments if each["segment_type"] == kind)
            assert total == stat(f"{name}_bytes.{kind}_pool.current")
    assert all(sum(b["size"] for b in each["blocks"]) == each["total_size"] for each in segments)
    assert "Allocated memory" in torch.cuda.memory_summary()


def test_the_driver_sees_memory_come_and_go():
    tensor = block(400 * MIB)
    free, total = torch.cuda.mem_get_info()
    del tensor
    torch.cuda.empty_cache()
    assert free + 390 * MIB <= torch.accelerator.get_memory_info()[0] <= total


def test_a_history_opens_in_the_viewer(tmp_path):
    with history():
        torch.cuda.memory._set_memory_metadata("a note")
        kept = block(30 * MIB)
        torch.cuda.memory._set_memory_metadata("")
        block(70 * MIB)
        torch.cuda.empty_cache()
        torch.cuda.memory._dump_snapshot(tmp_path / "snapshot")
    snapshot = pickle.loads((tmp_path / "snapshot").read_bytes())
    trace = snapshot["device_traces"][0]
    calls = [entry for entry in trace if entry["action"] in ("alloc", "free_completed")]
    assert [entry["size"] // MIB for entry in calls] == [30, 70, 70]
    assert [entry["user_metadata"] for entry in calls] == ["a note", "", ""]
    assert calls[0]["time_us"] <= calls[1]["time_us"] > 1e15
    signs = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
    assert 28 * MIB <= sum(signs.get(e["action"], 0) * e["size"] for e in trace) <= 32 * MIB
    frames = live_blocks(snapshot["segments"])[kept.data_ptr()]["frames"]
    assert "test_a_history_opens_in_the_viewer" in [frame["name"] for frame in frames]
    assert "<html" in _memory_viz.trace_plot(snapshot)
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert "30.0MiB" in _memory_viz.trace(snapshot)


def test_a_history_keeps_only_what_was_asked_for():
    with history(max_entries=4, skip_actions=["free_requested", "free_completed", "snapshot"]):
        for size in range(1, 10):
            block(size)
        trace = torch.cuda.memory._snapshot()["device_traces"][0]
    assert [entry["size"] for entry in trace] == [6, 7, 8, 9]


def test_running_out_raises_and_tells_observers():
    seen, ooms = [], stat("num_ooms")
    torch._C._cuda_attach_out_of_memory_observer(
        lambda device, size, *_: seen.append((device, size, len(torch.cuda.memory._snapshot())))
    )
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory. Tried to allocate 1024"):
        block(1 << 40)
    assert seen[0][:2] == (0, 1 << 40) and stat("num_ooms") == ooms + 1
    with pytest.raises(torch.OutOfMemoryError):
        block(1 << 62)
    assert torch.equal(pattern(MIB).cuda().cpu(), pattern(MIB))


def test_the_memory_fraction_is_a_limit():
    with room_for(200 * MIB):
        assert 0 < torch.cuda.get_per_process_memory_fraction() < 1
        held = block(150 * MIB)
        with pytest.raises(torch.OutOfMemoryError, match="allowed"):
            block(100 * MIB)
        del held
        block(180 * MIB)
    block(300 * MIB)


def test_the_fraction_can_fall_below_what_is_in_use():
    held = block(300 * MIB)
    with room_for(-200 * MIB):
        with pytest.raises(torch.OutOfMemoryError):
            block(50 * MIB)
        del held
        torch.cuda.empty_cache()
        block(50 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            block(150 * MIB)


def test_raw_pointers():
    before = torch.cuda.memory_allocated()
    ptr = torch.cuda.caching_allocator_alloc(1024, stream=torch.cuda.Stream())
    assert torch.cuda.memory_allocated() == before + 1024
    torch.cuda.caching_allocator_delete(ptr)
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.caching_allocator_alloc(0) == block(0).data_ptr() == 0


def test_caching_can_be_switched_off():
    before = torch.cuda.memory_reserved()
    torch.cuda.caching_allocator_enable(False)
    try:
        tensor = pattern(64 * MIB).cuda()
        assert torch.cuda.memory_reserved() == before
    finally:
        torch.cuda.caching_allocator_enable(True)
    assert torch.equal(tensor.cpu(), pattern(64 * MIB))


def test_a_storage_can_be_resized():
    tensor, before = pattern(8 * MIB).cuda(), torch.cuda.memory_allocated()
    tensor.untyped_storage().resize_(32 * MIB)
    assert torch.equal(tensor.cpu(), pattern(8 * MIB))
    tensor.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == before - 8 * MIB


@pytest.mark.parametrize("other", [0, pytest.param(1, marks=pytest.mark.two_gpus)])
def test_a_recorded_stream_keeps_a_block(other):
    side, tensor = torch.cuda.Stream(other), block(64 * MIB)
    ptr = tensor.data_ptr()
    with busy(side):
        tensor.record_stream(side)
        del tensor
        later = [block(64 * MIB) for _ in range(3)]
        assert all(abs(each.data_ptr() - ptr) >= 64 * MIB for each in later)
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 60 * MIB


@pytest.mark.two_gpus
def test_each_device_has_its_own_statistics_and_fraction():
    before = torch.cuda.memory_reserved(0)
    with room_for(20 * MIB):
        tensor = block(100 * MIB, "cuda:1")
    assert torch.cuda.memory_allocated(1) == tensor.numel() <= torch.cuda.memory_reserved(1)
    assert torch.cuda.memory_reserved(0) == before


def test_an_external_stream_can_be_destroyed_after_its_tensors():
    native, runtime = ctypes.c_void_p(), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaStreamCreate(ctypes.addressof(native)))
    before = torch.cuda.memory_reserved()
    with torch.cuda.stream(torch.cuda.ExternalStream(native.value)):
        block(50 * MIB)
    torch.cuda.check_error(runtime.cudaStreamDestroy(native.value))
    block(60 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before


def test_threads_with_streams_of_their_own():
    results = []

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            sizes = [4 << (seed + step * 7) % 22 for step in range(60)]
            results.append(all(torch.equal(pattern(n).cuda().cpu(), pattern(n)) for n in sizes))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert results == [True] * 4


def test_the_profiler_sees_memory():
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        tensor = block(20 * MIB)
    assert max(event.device_memory_usage for event in profile.events()) == tensor.numel()


def add_one(inbox, outbox):
    tensor = inbox.get()
    tensor.copy_(tensor.cpu() + 1)
    reply = pattern(1024).cuda()
    torch.cuda.synchronize()
    del tensor
    outbox.put(reply)
    inbox.get()


def test_tensors_go_to_another_process_and_back():
    processes = torch.multiprocessing.get_context("spawn")
    inbox, outbox, before = processes.Queue(), processes.Queue(), torch.cuda.memory_allocated()
    child = processes.Process(target=add_one, args=(inbox, outbox), daemon=True)
    child.start()
    tensor = pattern(10 * MIB).cuda()
    inbox.put(tensor[5:])
    assert torch.equal(outbox.get(timeout=60).cpu(), pattern(1024))
    assert torch.equal(tensor.cpu()[5:], pattern(10 * MIB)[5:] + 1)
    inbox.put(None)
    child.join()
    del tensor
    torch.cuda.ipc_collect()
    assert (child.exitcode, torch.cuda.memory_allocated()) == (0, before)
