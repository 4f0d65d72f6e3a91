"""Programs that lean on what PyTorch's allocator does without promising it."""

import contextlib
import ctypes
import functools
import gc
import os
import pickle
import subprocess
import sys
import threading
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from common import (
    MIB,
    block,
    busy,
    driver,
    foreign_capture,
    foreign_stream,
    pattern,
    peek,
    plain_memory,
    range_of,
    room_for,
    says_expandable,
    stat,
)
from subpool_torch._shim import build

torch.cuda.init()
HERE = Path(__file__).parent


def overwrite(sizes):
    return [torch.full((size // 4,), -1, dtype=torch.int32).cuda() for size in sizes]


def freed_pattern(size):
    """The address of a tensor that has been written, and freed."""
    return pattern(size).cuda().data_ptr()


# A freed block is reused only by its own stream


@pytest.mark.parametrize("size", [1024, 300 << 10, 24 * MIB])
@pytest.mark.parametrize("is_private", [False, True], ids=["default_pool", "mem_pool"])
def test_freed_memory_stays_with_its_stream(size, is_private):
    pool, first, second = torch.cuda.MemPool(), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.use_mem_pool(pool) if is_private else contextlib.nullcontext():
        with torch.cuda.stream(first):
            address = freed_pattern(size)
        torch.cuda.synchronize()
        with torch.cuda.stream(second):
            others = overwrite([size] * 4 + [64 * MIB])
        assert torch.equal(peek(address, size), pattern(size))
    del others


def test_graphs_of_two_streams_get_different_memory_in_one_pool():
    pool, graphs, addresses = torch.cuda.graph_pool_handle(), [], []
    for stream in torch.cuda.Stream(), torch.cuda.Stream():
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool, stream=stream):
            addresses.append(block(32 * MIB).fill_(1).data_ptr())
    assert abs(addresses[0] - addresses[1]) >= 32 * MIB


@pytest.mark.kernels
def test_a_stream_reads_what_another_has_freed():
    maker, third = torch.cuda.Stream(), torch.cuda.Stream()
    copy = torch.zeros(8 * MIB, dtype=torch.int32, device="cuda").add_(0)
    with torch.cuda.stream(maker):
        made = pattern(32 * MIB).cuda()
    torch.cuda.synchronize()
    with busy(torch.cuda.current_stream()):
        copy.add_(made)
        del made
        with torch.cuda.stream(third):
            others = [torch.full_like(copy, -1) for _ in range(4)]
    assert torch.equal(copy.cpu(), pattern(32 * MIB)) and others


@pytest.mark.kernels
def test_another_librarys_graph_keeps_its_temporaries():
    stream, graph, launchable = foreign_stream(), ctypes.c_void_p(), ctypes.c_void_p()
    with torch.cuda.stream(stream):
        source = torch.ones(8 * MIB, device="cuda")
        result = source * 2 + 1
        with foreign_capture(stream, graph):
            torch.add(source * 2, 1, out=result)
    assert driver("cuGraphInstantiateWithFlags", ctypes.byref(launchable), graph, 0) == 0
    torch.cuda.synchronize()
    others = overwrite([32 * MIB] * 3)
    assert driver("cuGraphLaunch", launchable, ctypes.c_void_p(stream.cuda_stream)) == 0
    torch.cuda.synchronize()
    assert result.eq(3).all() and all(other.eq(-1).all() for other in others)


def test_another_librarys_capture_survives_work_on_other_streams():
    def work():
        for step, stream in enumerate(streams * 5):
            with torch.cuda.stream(stream):
                kept.append([block((step + size) * MIB) for size in range(4)][1])

    streams, kept = [torch.cuda.Stream(), torch.cuda.Stream()], []
    with foreign_capture(foreign_stream()):
        (thread := threading.Thread(target=work)).start(), thread.join()
    assert len(kept) == 10


# An address is unmapped only by `empty_cache` or a shortage, after a wait for the whole device


def test_freed_addresses_stay_mapped_while_their_stream_grows():
    tensors = [block(24 * MIB) for _ in range(8)]
    addresses = [tensor.data_ptr() for tensor in tensors[::2]]
    del tensors[::2]
    for _ in range(3):
        torch.cuda.synchronize()
        tensors.append(block(96 * MIB))
    assert all(range_of(address + 12 * MIB) for address in addresses)


@pytest.mark.parametrize("cause", ["empty_cache", "shortage"])
def test_releasing_waits_for_every_stream(cause):
    reader, maker = foreign_stream(), torch.cuda.Stream()
    with room_for(300 * MIB):
        with torch.cuda.stream(maker):
            tensor = block(200 * MIB)
        with busy(reader):
            del tensor
            torch.cuda.empty_cache() if cause == "empty_cache" else block(200 * MIB)
            assert reader.query()


# A dead graph's pool stays mapped until then


def test_a_graph_can_be_dropped_while_it_runs():
    graph, runner = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        output, temporary = block(40 * MIB).fill_(1), block(100 * MIB).fill_(1).data_ptr()
    torch.cuda.synchronize()
    with busy(runner):
        del graph
        block(200 * MIB)
        assert range_of(temporary + 50 * MIB)
        torch.cuda.empty_cache()
        assert runner.query() and not range_of(temporary + 50 * MIB)
    address = output.data_ptr()
    del output
    assert range_of(address + 20 * MIB)


# Other processes


def read_and_drop(pipe):
    reader = foreign_stream()
    tensor = pipe.recv()
    last = int(tensor[-1:].cpu())
    with busy(reader):
        del tensor
        pipe.send((last, reader.query()))


def hold_until_told(pipe):
    tensors = pipe.recv()
    pipe.send(len(tensors)), pipe.recv()
    del tensors
    pipe.send("dropped")


@contextlib.contextmanager
def worker(function):
    processes = torch.multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    child = processes.Process(target=function, args=(theirs,), daemon=True)
    child.start(), theirs.close()
    yield ours
    child.join()
    torch.cuda.ipc_collect()
    assert child.exitcode == 0


def test_closing_a_received_tensor_waits_for_the_device():
    with worker(read_and_drop) as pipe:
        pipe.send(pattern(40 * MIB).cuda())
        assert pipe.recv() == (10 * MIB - 1, True)


def test_sent_tensors_are_collected_before_the_pool_grows():
    with worker(hold_until_told) as pipe:
        pipe.send([block(100 * MIB) for _ in range(2)])
        assert pipe.recv() == 2
        pipe.send("drop"), pipe.recv()
        reserved = torch.cuda.memory_reserved()
        later = [block(100 * MIB) for _ in range(2)]
        assert torch.cuda.memory_reserved() == reserved >= len(later) * 100 * MIB


@pytest.mark.parametrize("memory", [contextlib.nullcontext, plain_memory])
def test_a_process_that_was_started_separately_opens_a_tensor(memory):
    code = (
        "import gc, pickle, sys, torch\n"
        "torch.cuda.init()\n"
        "view = pickle.loads(sys.stdin.buffer.read())[5:]\n"
        "gc.collect()\n"
        "view.copy_(view.cpu() + 1), torch.cuda.synchronize()\n"
        "del view\n"
        "assert torch.cuda.get_allocator_backend() == 'native'"
    )
    before = torch.cuda.memory_allocated()
    with memory():
        neighbour, tensor = block(3 * MIB), pattern(6 * MIB).cuda()
    sent = bytes(ForkingPickler.dumps(tensor))
    subprocess.run([sys.executable, "-c", code], input=sent, check=True)
    assert torch.equal(tensor.cpu()[5:], pattern(6 * MIB)[5:] + 1)
    del tensor, neighbour
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == before


@pytest.mark.kernels
def test_a_process_that_was_started_separately_sends_a_tensor():
    code = (
        "import sys, torch.multiprocessing\n"
        "from multiprocessing.reduction import ForkingPickler\n"
        "tensor = torch.full((1 << 20,), 7.0, device='cuda')\n"
        "sys.stdout.buffer.write(ForkingPickler.dumps(tensor)), sys.stdout.flush(), input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as sender:
        assert pickle.load(sender.stdout).eq(7).all()
        sender.communicate(b"\n")


# It never calls a stream, and a free makes no call to CUDA


def test_an_external_stream_can_be_destroyed_before_its_tensors():
    stream = foreign_stream()
    with torch.cuda.stream(stream):
        tensors = [pattern(size).cuda() for size in (1024, 40 * MIB, 40 * MIB)]
    assert driver("cuStreamDestroy_v2", ctypes.c_void_p(stream.cuda_stream)) == 0
    del tensors[2]
    block(100 * MIB)
    torch.cuda.empty_cache()
    assert torch.equal(tensors[1].cpu(), pattern(40 * MIB))
    del tensors
    torch.cuda.empty_cache()


def test_the_per_thread_stream():
    with torch.cuda.stream(torch.cuda.ExternalStream(2)):
        assert torch.equal(pattern(4 * MIB).cuda().cpu(), pattern(4 * MIB))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_frees_what_it_has_inherited():
    with torch.cuda.stream(foreign_stream()):
        tensors = [pattern(size).cuda() for size in (1024, 40 * MIB)]
    if (child := os.fork()) == 0:
        del tensors
        gc.collect()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and torch.equal(tensors[1].cpu(), pattern(40 * MIB))


# A tensor lies in one `cudaMalloc`, unless the setting says otherwise


def is_plain(tensor):
    whole = range_of(tensor.data_ptr())
    handle, base = ctypes.create_string_buffer(64), ctypes.c_size_t(whole.start)
    is_inside = tensor.data_ptr() + tensor.nbytes <= whole.stop
    return is_inside and driver("cuIpcGetMemHandle", handle, base) == 0


def test_the_setting_says_what_a_tensor_is():
    setting = torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]
    assert is_plain(block(50 * MIB)) != setting == says_expandable()


def test_memory_is_plain_while_the_setting_is_off():
    block(100 * MIB), block(100)
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.MemPool()
    with plain_memory():
        tensors = [block(100), block(50 * MIB)]
        with torch.cuda.graph(graph):
            tensors.append(block(30 * MIB).fill_(1))
        with torch.cuda.use_mem_pool(pool):
            tensors.append(block(30 * MIB))
    assert all(map(is_plain, tensors))


# What NCCL and symmetric memory expect of a `MemPool`


@functools.cache
def segments_library():
    path = build([HERE / "segments.cpp"], "segments", "-O0", "-fvisibility=default")
    library = ctypes.CDLL(str(path))
    library.what_was_seen.restype = library.registration_order.restype = ctypes.c_char_p
    return library, str(path)


@pytest.mark.parametrize("has_allocator", [True, False], ids=["own_allocator", "plain"])
def test_a_mem_pools_segments_are_announced_in_order(has_allocator):
    library, path = segments_library()
    allocator = torch.cuda.CUDAPluggableAllocator(path, "get_segment", "put_segment")
    pool = torch.cuda.MemPool(allocator.allocator() if has_allocator else None)
    name = [ctypes.c_ulonglong(number) for number in pool.id]
    library.follow(*name)
    with torch.cuda.use_mem_pool(pool):
        tensors = [block(size * MIB) for size in (30, 50, 40)]
    assert library.registration_order(*name) == b"30 50 40 "
    del tensors[:2], pool
    del tensors
    torch.cuda.empty_cache()
    seen = library.what_was_seen().decode()
    assert seen == (
        "get alloc " * 3 + "free put " * 3 if has_allocator else "alloc " * 3 + "free " * 3
    )


def test_no_split_never_shares_a_segment():
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        block(64 * MIB)
        tensors = [block(size) for size in (16 * MIB, 16 * MIB, 100, 100)]
    assert [len(segment["blocks"]) for segment in pool.snapshot()] == [1] * 4
    del tensors


# It keeps what it has got


def test_memory_that_was_claimed_at_the_start_stays():
    block(400 * MIB)
    side, end = torch.cuda.Stream(), time.monotonic() + 10.5
    for is_last in False, True:
        for _ in range(5000):
            block(8 * MIB)
        with torch.cuda.stream(side):
            block((8 + is_last) * 8 * MIB)
        torch.cuda.synchronize()
        time.sleep(max(0, end - time.monotonic()))
    assert torch.cuda.memory_reserved() >= 400 * MIB


# A recorded block waits only for the other streams, as they were when it was freed


def test_a_recorded_block_does_not_wait_for_its_own_stream():
    side, tensor = torch.cuda.Stream(), block(100 * MIB)
    tensor.record_stream(side)
    with busy(torch.cuda.current_stream()):
        reserved = torch.cuda.memory_reserved()
        del tensor
        side.synchronize()
        block(100 * MIB)
        assert torch.cuda.memory_reserved() == reserved


def test_a_recorded_block_does_not_wait_for_later_work():
    side, tensor = torch.cuda.Stream(), block(100 * MIB)
    tensor.record_stream(side)
    reserved = torch.cuda.memory_reserved()
    del tensor
    side.synchronize()
    with busy(side):
        block(100 * MIB)
    assert torch.cuda.memory_reserved() == reserved


def test_a_recorded_block_is_active_until_its_streams_are_done():
    side, before = torch.cuda.Stream(), stat("active_bytes.all.current")
    with busy(side):
        block(100 * MIB).record_stream(side)
        assert stat("active_bytes.all.current") == before + 100 * MIB
    block(1)
    assert stat("active_bytes.all.current") == before


def test_a_recorded_block_can_be_freed_during_a_capture():
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    before, tensor = stat("active_bytes.all.current"), block(100 * MIB)
    tensor.record_stream(side)
    with torch.cuda.graph(graph, stream=side):
        del tensor
        block(MIB).fill_(1)
    del graph
    torch.cuda.empty_cache()
    assert stat("active_bytes.all.current") < before + MIB
