"""A tensor that grows and shrinks at a fixed address."""

import ctypes
import math
from collections.abc import Sequence

import torch

from ._shim import Shim


class _Block:
    """The shim's block. The tensor's storage keeps it."""

    def __init__(self, shim: Shim, capacity: int) -> None:
        self.shim, self.handle, self.address = shim, ctypes.c_void_p(), ctypes.c_size_t()
        outputs = ctypes.byref(self.handle), ctypes.byref(self.address)
        shim.call("growable_begin", ctypes.c_size_t(capacity), *outputs)

    def __del__(self) -> None:
        if self.handle:
            self.shim.call("growable_end", self.handle)


class Growable:
    """From `Pool.growable`. Only the rows of `tensor` that are committed may be touched.

    Its calls are ordered with the work of the current stream, and cannot be made in a capture.
    The memory lasts until this, the tensor and all its views have gone.
    """

    def __init__(
        self, shim: Shim, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        capacity = math.prod(shape) * dtype.itemsize
        if not shape or min(shape) <= 0 or capacity >= 1 << 63:
            raise ValueError(f"the shape {tuple(shape)} has no rows, or is too large")
        self._stream = torch.cuda.current_stream(device)
        with torch.cuda.device(self._stream.device):
            self._block = _Block(shim, capacity)
        storage = torch._C._construct_storage_from_data_pointer(
            self._block.address.value, self._stream.device, capacity
        )
        storage.__dict__["_subpool_block"] = self._block
        empty = torch.empty(0, dtype=dtype, device=self._stream.device)
        self.tensor = empty.set_(storage, 0, tuple(shape))
        self._rows, self._row_size = shape[0], capacity // shape[0]

    @property
    def committed_bytes(self) -> int:
        """How many bytes have memory, in units of 4 KiB."""
        size = ctypes.c_size_t()
        self._block.shim.call("growable_committed", self._block.handle, ctypes.byref(size))
        return size.value

    def commit(self, start: int, stop: int) -> torch.Tensor:
        """Give `tensor[start:stop]` memory, and return it. Rows that had none are uninitialised.

        If the device has no room it raises `torch.OutOfMemoryError`, and nothing has changed.
        """
        self._call("growable_commit", start, stop)
        if (current := torch.cuda.current_stream(self._stream.device)) != self._stream:
            current.wait_stream(self._stream)
        return self.tensor[start:stop]

    def decommit(self, start: int, stop: int) -> None:
        """Give up the memory of `tensor[start:stop]`, which `empty_cache` then releases."""
        self._call("growable_decommit", start, stop)
        if (current := torch.cuda.current_stream(self._stream.device)) != self._stream:
            self._stream.wait_stream(current)

    def _call(self, name: str, start: int, stop: int) -> None:
        if not 0 <= start <= stop <= self._rows:
            raise IndexError(f"{start}:{stop} is no range of the {self._rows} rows")
        bytes_of = (ctypes.c_size_t(rows * self._row_size) for rows in (start, stop - start))
        self._block.shim.call(name, self._block.handle, *bytes_of)
