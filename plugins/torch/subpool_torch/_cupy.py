"""CuPy's allocations, through PyTorch's allocator."""

import cupy
import torch


class _Block:
    """Frees its memory when CuPy drops it."""

    def __init__(self, ptr: int) -> None:
        self._ptr = ptr
        self._free = torch._C._cuda_cudaCachingAllocator_raw_delete

    def __del__(self) -> None:
        self._free(self._ptr)


def _allocate(size: int) -> cupy.cuda.MemoryPointer:
    device, stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream()
    try:
        ptr = torch.cuda.caching_allocator_alloc(size, device, stream.ptr)
    except torch.OutOfMemoryError as error:
        # CuPy's own code, and its users', catch only this type.
        held = torch.cuda.memory_reserved(device)
        raise cupy.cuda.memory.OutOfMemoryError(size, held) from error
    memory = cupy.cuda.UnownedMemory(ptr, size, _Block(ptr), device)
    return cupy.cuda.MemoryPointer(memory, 0)


def install() -> None:
    cupy.cuda.set_allocator(_allocate)
    cupy.get_default_memory_pool().free_all_blocks()
