"""What subpool offers beyond PyTorch's own memory functions."""

import ctypes
from collections.abc import Sequence
from typing import TypeAlias

import torch

from ._growable import Growable
from ._shim import Shim

_COUNTERS = (
    "requested",
    "peak_requested",
    "used",
    "pending",
    "reserved",
    "peak_reserved",
    "provider_allocations",
    "pages_moved",
    "asleep",
)

_Private: TypeAlias = torch.cuda.MemPool | tuple[int, int] | None


class Pool:
    """The allocator that `enable` has switched on."""

    def __init__(self, shim: Shim) -> None:
        self._shim = shim

    def counters(self) -> dict[str, int]:
        """Bytes, and counts of driver allocations and of pages moved, over all devices."""
        values = (ctypes.c_size_t * len(_COUNTERS))()
        self._shim.call("counters", values)
        return dict(zip(_COUNTERS, values, strict=True))

    def trim(self, keep: int = 0) -> None:
        """Wait for the device, and release idle memory down to `keep` bytes."""
        if keep < 0:
            raise ValueError(f"keep is {keep}, which is below zero")
        self._shim.call("trim", ctypes.c_size_t(min(keep, 1 << 63)))

    def maintain(self) -> None:
        """Wait for the device, release what has not been needed for ten seconds, and flush the log.

        A device that has a graph keeps its memory.
        """
        self._shim.call("maintain")
        self._shim.call("flush_log")

    def sleep(self, only: _Private = None, *, keep_contents: bool = True) -> None:
        """Wait for the device, and give back all memory, or that of one `MemPool` or graph's pool.

        Tensors and graphs keep their addresses, and must not be used until `wake`. Their contents
        are kept in the host's memory meanwhile, unless `keep_contents` is false.
        """
        self._shim.call("sleep", _id_of(only), ctypes.c_bool(keep_contents))

    def wake(self, only: _Private = None) -> None:
        """Undo `sleep`. If the device has no room it raises, and can be called again."""
        self._shim.call("wake", _id_of(only))

    def growable(
        self,
        shape: Sequence[int],
        *,
        dtype: torch.dtype = torch.uint8,
        device: torch.device | str = "cuda",
    ) -> Growable:
        """Reserve addresses for a tensor of `shape`, whose rows get memory as they are needed."""
        return Growable(self._shim, shape, dtype, torch.device(device))

    def share_with_cupy(self) -> None:
        """Make CuPy allocate here from now on, so that neither hoards memory from the other."""
        from . import _cupy

        _cupy.install()


def _id_of(pool: _Private) -> object:
    if pool is None:
        return None
    return (ctypes.c_ulonglong * 2)(*(pool if isinstance(pool, tuple) else pool.id))
