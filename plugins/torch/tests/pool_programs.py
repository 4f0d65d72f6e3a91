"""Ordinary uses of graphs and of `MemPool`. They know nothing of subpool."""

import ctypes
import os
import subprocess

import pytest
import torch
from common import MIB, block, live_blocks, room_for

torch.cuda.init()


def test_a_mem_pool_keeps_its_memory_to_itself():
    before, pool = torch.cuda.memory_reserved(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        ptr = block(40 * MIB).data_ptr()
    torch.cuda.empty_cache()
    assert sum(segment["total_size"] for segment in pool.snapshot()) == 40 * MIB
    assert block(40 * MIB).data_ptr() != ptr
    with torch.cuda.use_mem_pool(pool):
        tensor = block(40 * MIB)
    assert list(live_blocks(pool.snapshot())) == [tensor.data_ptr()] == [ptr]
    del pool, tensor
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before


def test_a_mem_pool_lends_when_memory_is_short():
    pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        ptr = block(100 * MIB).data_ptr()
    with room_for(10 * MIB):
        assert block(100 * MIB).data_ptr() == ptr


def test_a_mem_pool_lends_only_what_it_has():
    pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        block(100 * MIB)
    with room_for(60 * MIB), pytest.raises(torch.OutOfMemoryError):
        block(140 * MIB)


def test_a_mem_pool_with_an_allocator_of_its_own(tmp_path):
    source = """
        int cudaMalloc(void **, unsigned long), cudaFree(void *), live;
        void *get(unsigned long size) { void *ptr = 0; cudaMalloc(&ptr, size); live++; return ptr; }
        void put(void *ptr) { cudaFree(ptr); live--; }
    """
    library = str(tmp_path / "own.so")
    runtime = os.path.join(os.path.dirname(torch.__file__), "lib", "libc10_cuda.so")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-Wl,--no-as-needed", runtime]
    subprocess.run([*command, "-o", library], input=source, text=True, check=True)
    live = ctypes.c_int.in_dll(ctypes.CDLL(library), "live")
    allocator = torch.cuda.CUDAPluggableAllocator(library, "get", "put")
    pool = torch.cuda.MemPool(allocator.allocator())
    with torch.cuda.use_mem_pool(pool):
        tensor = block(30 * MIB)
    assert live.value == len(pool.snapshot()) == 1
    del tensor, pool
    torch.cuda.empty_cache()
    assert live.value == 0


def test_a_graph_holds_its_memory_until_it_goes():
    before, graph = torch.cuda.memory_reserved(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block(100 * MIB).fill_(1)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() >= before + 100 * MIB
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before + 2 * MIB


def test_graphs_can_share_a_pool():
    first, second, ptrs = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), []
    handle = torch.cuda.graph_pool_handle()
    for graph in first, second:
        with torch.cuda.graph(graph, pool=handle):
            ptrs.append(block(100 * MIB).fill_(1).data_ptr())
    assert ptrs[0] == ptrs[1]


def test_running_out_during_a_capture_leaves_it_usable():
    graph = torch.cuda.CUDAGraph()
    with room_for(100 * MIB), torch.cuda.graph(graph):
        block(20 * MIB).fill_(1)
        with pytest.raises(torch.OutOfMemoryError):
            block(200 * MIB)
        tensor = block(20 * MIB).fill_(1)
    graph.replay()
    assert tensor.data_ptr() in live_blocks(torch.cuda.memory_snapshot(graph.pool()))


def test_a_pool_goes_back_to_a_checkpoint():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [block(size).fill_(1) for size in (100, 5 * MIB, 30 * MIB)]
    ptrs = {tensor.data_ptr() for tensor in outputs}
    state = torch._C._cuda_getCheckpointState(0, graph.pool())
    del outputs
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), set())
    torch._C._cuda_setCheckpointPoolState(0, state, [], [])
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), ptrs)
    assert live_blocks(torch.cuda.memory_snapshot(graph.pool())).keys() == ptrs
    for ptr in ptrs:
        torch.cuda.caching_allocator_delete(ptr)


@pytest.mark.kernels
def test_a_graph_replays_after_other_work_has_churned():
    source, graph = torch.ones(MIB, device="cuda"), torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    with torch.cuda.graph(graph):
        doubled = source * 2
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            tripled = doubled + source
        doubled.record_stream(side)
        del doubled
        result = torch.full_like(source, 4)
        torch.cuda.current_stream().wait_stream(side)
        result += tripled
    for value in range(1, 6):
        others = [block(size * value * MIB).fill_(7) for size in range(1, 9)]
        del others[::2]
        torch.cuda.empty_cache()
        source.fill_(value)
        graph.replay()
        assert result.eq(3 * value + 4).all() and all(other.eq(7).all() for other in others)


@pytest.mark.kernels
def test_random_numbers_in_and_after_a_graph():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        numbers = torch.rand(1000, device="cuda")
    graph.replay()
    first = numbers.clone()
    graph.replay()
    assert not torch.equal(first, numbers)
    assert 0.4 < torch.rand(10_000, device="cuda").mean() < 0.6
