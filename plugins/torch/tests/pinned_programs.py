"""What programs lean on in PyTorch's allocator of pinned memory."""

import gc
import os
import threading

import pytest
import torch
from common import MIB, block, busy, pattern


def pinned(size):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def span(tensor):
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)


def is_handed_out_again(freed):
    held = [pinned(size) for size in [len(freed), len(freed) // 2] * 8]
    return any(span(each).start < freed.stop and freed.start < span(each).stop for each in held)


@pytest.fixture(autouse=True)
def empty_cache():
    block(1)
    torch._C._host_emptyCache()


@pytest.mark.parametrize("size", [1, 600, 4096, 5000, 3 * MIB + 1])
def test_it_is_pinned_and_aligned_for_direct_io(size):
    tensors = [pinned(size) for _ in range(3)]
    assert all(each.is_pinned() and each[-1:].is_pinned() for each in tensors)
    assert all(each.data_ptr() % (4096 if size >= 4096 else 512) == 0 for each in tensors)
    assert not torch.empty(size).is_pinned() and pinned(0).nbytes == 0


@pytest.mark.parametrize("size", [4096, 4 * MIB])
@pytest.mark.parametrize("is_source", [True, False])
def test_a_block_waits_for_a_copy_on_any_stream_even_through_a_view(size, is_source):
    stream, on_device, host = torch.cuda.Stream(), block(size // 2), pinned(size)
    freed = span(host)
    with busy(stream), torch.cuda.stream(stream):
        ends = [on_device, host[size // 2 :]]
        ends[not is_source].copy_(ends[is_source], non_blocking=True)
        del host, ends
        assert not is_handed_out_again(freed)
    assert is_handed_out_again(freed)


def test_a_pinning_thread_passes_batches_on():
    batches = []

    def pin():
        batches.extend((pattern(size) + size).pin_memory() for size in range(MIB, 9 * MIB, MIB))

    (thread := threading.Thread(target=pin)).start(), thread.join()
    copies = [batches.pop(0).to("cuda", non_blocking=True) for _ in range(8)]
    assert all(torch.equal(each.cpu(), pattern(each.nbytes) + each.nbytes) for each in copies)


def test_offloaded_weights_come_back_as_they_were():
    stream, sizes = torch.cuda.Stream(), [3 * MIB, 4096, 11 * MIB, 5 * MIB]
    with torch.cuda.stream(stream):
        weights = [pattern(size).cuda() for size in sizes]
        for _ in range(5):
            offloaded = [each.to("cpu", non_blocking=True) for each in weights]
            assert all(each.is_pinned() for each in offloaded)
            weights = [each.to("cuda", non_blocking=True) for each in offloaded]
        assert all(torch.equal(each.cpu(), pattern(each.nbytes)) for each in weights)


def test_a_forked_worker_frees_what_it_has_inherited():
    batch = pattern(4 * MIB).pin_memory()
    if (child := os.fork()) == 0:
        del batch
        gc.collect()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and torch.equal(batch, pattern(4 * MIB))


def test_a_block_that_a_graph_has_made_is_never_anothers():
    graph, on_device = torch.cuda.CUDAGraph(), block(MIB)
    with torch.cuda.graph(graph):
        host = pinned(MIB)
        on_device.copy_(host, non_blocking=True)
        freed = span(host)
        del host
    assert not is_handed_out_again(freed)


def test_a_block_can_be_freed_during_a_capture():
    host = pinned(MIB)
    host.to("cuda", non_blocking=True)
    freed, torch_stream = span(host), torch.cuda.Stream()
    with torch.cuda.stream(torch_stream):
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        del host
        graph.capture_end()
    torch.cuda.synchronize()
    assert is_handed_out_again(freed)


def test_the_statistics_follow_blocks_and_the_cache():
    def held():
        return torch.cuda.host_memory_stats()["allocated_bytes.current"]

    torch.cuda.reset_accumulated_host_memory_stats()
    before, host = held(), pinned(64 * MIB)
    assert held() - before >= 62 * MIB and torch.cuda.host_memory_stats()["num_host_alloc"] > 0
    del host
    assert held() - before >= 62 * MIB
    torch._C._host_emptyCache()
    stats = torch.cuda.host_memory_stats()
    assert held() <= before and stats["allocated_bytes.peak"] >= 64 * MIB
    assert stats["num_host_free"] > 0 and stats["host_free_time.count"] > 0
    torch.cuda.reset_peak_host_memory_stats()
    assert torch.cuda.host_memory_stats()["allocated_bytes.peak"] == held()
