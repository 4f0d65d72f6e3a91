"""What only subpool offers. It enables itself, so it needs a process of its own."""

import ctypes
import gc
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import subpool_torch
import torch
from common import (
    MIB,
    PROCESS,
    block,
    busy,
    history,
    needs_stand_in,
    pattern,
    plain_memory,
    range_of,
    room_for,
    stand_in_count,
)

LOG = Path(tempfile.mkdtemp(), "log.csv")
pool = subpool_torch.enable(os.environ.get("SUBPOOL_TORCH"), max_size=900 * MIB, log=LOG)


def test_it_is_the_backend():
    assert torch.cuda.get_allocator_backend() == "subpool"


def test_the_settings_tell_libraries_what_memory_they_get():
    block(1)
    assert torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]
    assert "expandable_segments:True" in os.environ["PYTORCH_CUDA_ALLOC_CONF"]
    assert os.environ["NCCL_GRAPH_REGISTER"] == "0"


@pytest.mark.parametrize("release", [pool.trim, pool.maintain, lambda: (pool.sleep(), pool.wake())])
def test_releasing_waits_for_the_device(release):
    reader, tensor = torch.cuda.Stream(), block(64 * MIB)
    with busy(reader):
        del tensor
        release()
        assert reader.query()


def test_maintaining_leaves_a_device_with_a_graph_alone():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block(MIB).fill_(1)
    block(64 * MIB)
    pool.maintain()
    assert pool.counters()["pending"] >= 64 * MIB


def test_old_addresses_are_bounded():
    """Each round moves pages, and nothing waits for the device."""
    before, addresses = pool.counters()["pages_moved"], set()
    caches = [block(2 * MIB) for _ in range(4)]
    for step in range(4000):
        caches[step % 4] = block(2 * MIB * (1 + step * 7919 % 5))
        addresses.add(caches[step % 4].data_ptr())
    counters = pool.counters()
    assert 0 < (counters["pages_moved"] - before) * 2 * MIB <= 17 * counters["reserved"]
    assert all(map(range_of, addresses))


@needs_stand_in
def test_a_peer_is_let_in_only_when_it_asks():
    def peers(tensor):
        return PROCESS.stand_in_peers(ctypes.c_void_p(tensor.data_ptr()))

    earlier = block(4 * MIB)
    assert peers(earlier) == 0b01
    block(4 * MIB, "cuda:1").copy_(earlier), earlier.copy_(block(4 * MIB, "cuda:1"))
    assert peers(earlier) == peers(block(8 * MIB)) == 0b11


@needs_stand_in
def test_a_capture_counts_from_before_the_driver_begins_it():
    @ctypes.CFUNCTYPE(None)
    def just_before():
        thread = threading.Thread(target=lambda: (block(8 * MIB), torch.cuda.empty_cache()))
        waits.append(stand_in_count("device_waits")), thread.start(), thread.join()

    waits, hook = [], ctypes.c_void_p.in_dll(PROCESS, "stand_in_before_capture")
    hook.value = ctypes.cast(just_before, ctypes.c_void_p).value
    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            block(8 * MIB)
            torch.cuda.empty_cache()
            assert waits == [stand_in_count("device_waits")]
    finally:
        hook.value = None


def test_threads_do_not_share_the_per_thread_stream():
    def allocate():
        with torch.cuda.stream(torch.cuda.ExternalStream(2)):
            addresses.append(block(8 * MIB).data_ptr())

    addresses = []
    allocate(), (thread := threading.Thread(target=allocate)).start(), thread.join(), allocate()
    assert addresses[0] == addresses[2] != addresses[1]


def test_a_shortage_takes_memory_from_other_streams_after_a_wait():
    side = torch.cuda.Stream()
    for memory in plain_memory(), torch.cuda.stream(side):
        with memory:
            block(600 * MIB)
        with busy(side):
            block(600 * MIB)
            assert side.query()


def test_counters_follow_tensors_and_trim_releases():
    before, tensor = pool.counters(), block(100 * MIB)
    assert pool.counters()["requested"] - before["requested"] == tensor.numel()
    del tensor
    torch.cuda.synchronize()
    pool.trim(60 * MIB)
    assert 60 * MIB <= pool.counters()["reserved"] < 100 * MIB <= pool.counters()["peak_reserved"]


@pytest.mark.parametrize("other", [0, pytest.param(1, marks=pytest.mark.two_gpus)])
def test_the_maximum_size_spans_the_devices(other):
    held = block(600 * MIB)
    with pytest.raises(RuntimeError, match=r"CUDA out of memory.*maximum size"):
        block(400 * MIB, f"cuda:{other}")
    del held
    assert block(400 * MIB, f"cuda:{other}").numel() <= torch.cuda.memory_reserved(other)


def test_pages_move_so_that_holes_add_up():
    torch.cuda.reset_peak_memory_stats()
    tensors = [pattern(20 * MIB).cuda() for _ in range(10)]
    del tensors[::2]
    tensors.append(pattern(100 * MIB).cuda())
    assert torch.cuda.max_memory_reserved() <= 1.03 * torch.cuda.max_memory_allocated()
    assert pool.counters()["pages_moved"] > 0
    assert all(torch.equal(tensor.cpu(), pattern(4 * tensor.numel())) for tensor in tensors)


def test_calls_are_logged():
    block(12345)
    pool.maintain()
    rows = [row.split(",") for row in LOG.read_text().splitlines() if ",12345," in row]
    assert [row[2:5:2] for row in rows] == [["allocate", "12345"], ["free", "12345"]]


def test_sleep_returns_memory_and_wake_restores_it():
    tensor = pattern(200 * MIB).cuda()
    free = torch.cuda.mem_get_info()[0]
    pool.sleep()
    assert torch.cuda.mem_get_info()[0] >= free + 190 * MIB
    assert torch.cuda.memory_reserved() == 0 and pool.counters()["asleep"] >= 200 * MIB
    with pytest.raises(RuntimeError, match="sleep"):
        block(8)
    with room_for(50 * MIB), pytest.raises(RuntimeError, match="cannot wake"):
        torch.cuda.set_per_process_memory_fraction(0.0001, torch.cuda.device_count() - 1)
        pool.wake()
    torch.cuda.set_per_process_memory_fraction(1.0, torch.cuda.device_count() - 1)
    pool.wake()
    assert torch.equal(tensor.cpu(), pattern(200 * MIB))


def test_nccl_hears_that_a_sleep_changes_a_mem_pools_pages():
    cache = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(cache):
        tensor = block(10 * MIB)
    with history():
        pool.sleep(cache), pool.wake(cache)
        trace = torch.cuda.memory._snapshot()["device_traces"][0]
    actions = [entry["action"] for entry in trace if entry["addr"] == tensor.data_ptr()]
    assert actions == ["segment_free", "segment_alloc"]


def test_a_tensor_outlives_its_pool_in_a_sleep():
    cache = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(cache):
        tensor = pattern(8 * MIB).cuda()
    pool.sleep()
    del cache
    torch.cuda.empty_cache()
    pool.wake()
    assert torch.equal(tensor.cpu(), pattern(8 * MIB))


def test_one_mem_pool_can_sleep_and_forget():
    cache, weights = torch.cuda.MemPool(), pattern(8 * MIB).cuda()
    with torch.cuda.use_mem_pool(cache):
        tensor = block(100 * MIB)
    reserved = torch.cuda.memory_reserved()
    pool.sleep(cache, keep_contents=False)
    assert torch.cuda.memory_reserved() <= reserved - 100 * MIB
    assert torch.equal(weights.cpu(), pattern(8 * MIB))
    pool.wake(cache)
    assert torch.equal(tensor.view(torch.int32).copy_(pattern(100 * MIB)).cpu(), pattern(100 * MIB))
    with pytest.raises(RuntimeError, match="no memory pool"):
        pool.sleep((0, 12345))


@pytest.mark.kernels
def test_a_graph_replays_after_a_sleep():
    source, graph = torch.ones(MIB, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source * 2 + 1
    pool.sleep()
    pool.wake()
    graph.replay()
    assert result.eq(3).all()


@pytest.mark.kernels
def test_cupy_and_pytorch_reuse_each_others_memory():
    cupy = pytest.importorskip("cupy")
    pool.share_with_cupy()
    block(600 * MIB)
    with cupy.cuda.Stream():
        array = cupy.ones(600 * MIB, cupy.uint8)
        assert torch.cuda.memory_allocated() >= 600 * MIB and int(array[-1]) == 1
        assert cupy.empty(0).size == 0
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(600 * MIB, cupy.uint8)
    del array
    assert block(600 * MIB).fill_(2)[-1] == 2


def test_enabling_late_is_refused():
    block(8)
    with pytest.raises(RuntimeError, match="before any CUDA tensor"):
        subpool_torch.enable()


def test_a_growable_tensor_keeps_its_address_and_its_rows():
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    cache = pool.growable((1 << 16, MIB // 4), dtype=torch.int32)
    address = cache.tensor.data_ptr()
    for rows in range(100, 500, 100):
        cache.commit(0, rows)[-1].copy_(pattern(MIB) + rows)
    assert torch.cuda.memory_allocated() - allocated == cache.committed_bytes == 400 * MIB
    assert all(torch.equal(cache.tensor[n - 1].cpu(), pattern(MIB) + n) for n in (100, 400))

    cache.decommit(100, 400)
    assert range_of(address + 399 * MIB), "a kernel may still be using it"
    torch.cuda.empty_cache()
    assert not range_of(address + 399 * MIB)
    assert torch.cuda.memory_reserved() - reserved == 100 * MIB

    view = cache.tensor[99]
    del cache
    gc.collect(), torch.cuda.empty_cache()
    assert torch.equal(view.cpu(), pattern(MIB) + 100)
    del view
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (allocated, reserved)


def test_a_growable_tensor_takes_part_in_a_shortage_and_refuses_what_is_wrong():
    cache = pool.growable((1000, MIB))
    with torch.cuda.stream(torch.cuda.Stream()):
        block(600 * MIB)
    cache.commit(0, 500)
    with pytest.raises(torch.OutOfMemoryError):
        cache.commit(0, 1000)
    assert cache.committed_bytes == 500 * MIB
    cache.decommit(0, 500)
    block(600 * MIB)
    with pytest.raises(IndexError):
        cache.commit(0, 1001)
    with pytest.raises(ValueError, match="no rows"):
        pool.growable((0, 4))
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="captured"):
        cache.commit(0, 1)


@pytest.mark.kernels
def test_the_example_of_a_growable_cache():
    example = Path(__file__).parents[3] / "examples" / "growable_cache.py"
    subprocess.run([sys.executable, example], check=True)


def test_pinned_blocks_are_not_rounded_and_a_graph_keeps_those_that_it_copies():
    def held():
        torch._C._host_emptyCache()
        return torch.cuda.host_memory_stats()["allocated_bytes.current"]

    on_device, before = block(34 * MIB), held()
    host = torch.empty(34 * MIB, dtype=torch.uint8, pin_memory=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        on_device.copy_(host, non_blocking=True)
    del host
    assert 32 * MIB <= held() - before <= 36 * MIB
    del graph
    assert held() <= before + 1


@needs_stand_in
def test_a_forked_worker_can_read_a_pinned_dataset():
    block(1)
    dataset = pattern(4 * MIB).pin_memory()
    if (child := os.fork()) == 0:
        os._exit(int(dataset[7]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_forked_worker_frees_a_pinned_batch_that_has_been_copied():
    batch = pattern(4 * MIB).pin_memory()
    batch.to("cuda", non_blocking=True)
    if (child := os.fork()) == 0:
        del batch
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
