import contextlib
import ctypes
import os

import pytest
import torch

MIB = 1 << 20
PROCESS = ctypes.CDLL(None)
ON_STAND_IN = hasattr(PROCESS, "stand_in_stall")
needs_stand_in = pytest.mark.skipif(not ON_STAND_IN, reason="looks into the stand-in driver")


def stand_in_count(name):
    return ctypes.c_int.in_dll(PROCESS, f"stand_in_{name}").value


def driver(name, *arguments):
    """Calls the driver, as another library would, and returns its code."""
    return getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)


def range_of(address):
    """The driver's allocation that has `address`, or None if nothing is mapped there."""
    base, size = ctypes.c_size_t(), ctypes.c_size_t()
    arguments = ctypes.byref(base), ctypes.byref(size), ctypes.c_size_t(address)
    failed = driver("cuMemGetAddressRange_v2", *arguments)
    return None if failed else range(base.value, base.value + size.value)


def peek(address, size):
    """What is at an address that has been freed, as a graph or another stream would see it."""
    assert range_of(address) and range_of(address + size - 1), "the address is not mapped"
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cuda", 0), size)
    return torch.empty(0, dtype=torch.int32).set_(storage.cpu())


def foreign_stream():
    """A non-blocking stream that another library has made."""
    block(1)
    handle = ctypes.c_void_p()
    assert driver("cuStreamCreate", ctypes.byref(handle), 1) == 0
    return torch.cuda.ExternalStream(handle.value)


@contextlib.contextmanager
def foreign_capture(stream, graph=None):
    """Another library's capture, in relaxed mode as CuPy's are. It fails if that is ruined."""
    handle = ctypes.c_void_p(stream.cuda_stream)
    assert driver("cuStreamBeginCapture_v2", handle, 2) == 0
    try:
        yield
    finally:
        code = driver(
            "cuStreamEndCapture",
            handle,
            ctypes.byref(ctypes.c_void_p() if graph is None else graph),
        )
    assert code == 0, "the capture was ruined"


def says_expandable():
    return "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")


@contextlib.contextmanager
def plain_memory():
    """Switches expandable segments off for a while, as libraries do."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{says_expandable()}")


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
    if stall := getattr(PROCESS, "stand_in_stall", None):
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
