"""With `share_between_streams`. It enables itself, so it needs a process of its own."""

import ctypes
import time

import pytest
import subpool_torch
import torch
from common import MIB, block, busy, foreign_stream, needs_stand_in, pattern, stand_in_count

pool = subpool_torch.enable(share_between_streams=True)
HAS_EVENT = hasattr(ctypes.CDLL("libcuda.so.1"), "cuCtxRecordEvent")


def growth_for_a_second_stream():
    """By how many blocks the pool grows when one stream frees a block, and another asks for it."""
    with torch.cuda.stream(torch.cuda.Stream()):
        block(100 * MIB)
    reserved = torch.cuda.memory_reserved()
    with torch.cuda.stream(torch.cuda.Stream()):
        block(100 * MIB)
    return round((torch.cuda.memory_reserved() - reserved) / (100 * MIB))


def test_memory_passes_between_streams_unless_the_driver_is_older():
    assert growth_for_a_second_stream() == (0 if HAS_EVENT else 1)


@needs_stand_in
def test_the_stream_that_takes_memory_waits_for_the_whole_device():
    waits = stand_in_count("stream_waits")
    with busy(reader := foreign_stream()):
        assert growth_for_a_second_stream() == 0 and not reader.query()
    assert stand_in_count("stream_waits") == waits + 1


def test_nothing_passes_while_a_graph_lives():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block(MIB).fill_(1)
    assert growth_for_a_second_stream() == 1
    del graph
    torch.cuda.empty_cache()
    assert growth_for_a_second_stream() == 0


@pytest.mark.kernels
def test_a_third_stream_may_still_be_reading():
    copy = torch.zeros(8 * MIB, dtype=torch.int32, device="cuda").add_(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        made = pattern(32 * MIB).cuda()
    torch.cuda.synchronize()
    with busy(torch.cuda.current_stream()):
        copy.add_(made)
        del made
        with torch.cuda.stream(torch.cuda.Stream()):
            others = [(time.sleep(0.01), torch.full_like(copy, -1)) for _ in range(4)]
    assert torch.equal(copy.cpu(), pattern(32 * MIB)) and others
