import contextlib
import ctypes

import torch

MIB = 1 << 20


def block(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def pattern(size):
    return torch.arange(size // 4, dtype=torch.int32)


def stat(name):
    return torch.cuda.memory_stats()[name]


def live_blocks(segments):
    blocks = (block for segment in segments for block in segment["blocks"])
    return {block["address"]: block for block in blocks if block["state"] == "active_allocated"}


@contextlib.contextmanager
def room_for(size):
    """Lets the allocator reserve only `size` more bytes."""
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@contextlib.contextmanager
def history(**settings):
    torch.cuda.memory._record_memory_history(stacks="python", clear_history=True, **settings)
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(None)


@contextlib.contextmanager
def busy(stream):
    """Keeps the stream's later work from completing for a while."""
    if stall := getattr(ctypes.CDLL(None), "stand_in_stall", None):
        stall(ctypes.c_void_p(stream.cuda_stream), 1)
    else:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1_000_000_000)
    try:
        yield
    finally:
        if stall:
            stall(ctypes.c_void_p(stream.cuda_stream), 0)
        stream.synchronize()
