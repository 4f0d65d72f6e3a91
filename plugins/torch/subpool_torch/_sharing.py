"""Sending tensors to a process that has this package, but has PyTorch's own allocator.

That allocator cannot open our handles. So a handle that is unpickled first teaches its process to
open them, through the library alone: the process keeps its allocator, and compiles nothing.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path

import torch

from ._shim import packaged_library

# As in `shim/sharing.h`.
_OURS = b"\x7fsubpool"


def mark_sent_handles(library: Path) -> None:
    class Handle(bytes):
        def __reduce__(self) -> tuple[Callable[..., bytes], tuple[bytes, str]]:
            return _received, (bytes(self), str(library))

    share = torch.UntypedStorage._share_cuda_

    def share_and_mark(storage: torch.UntypedStorage) -> tuple[object, ...]:
        device, handle, *rest = share(storage)
        return (device, Handle(handle) if handle and handle.startswith(_OURS) else handle, *rest)

    torch.UntypedStorage._share_cuda_ = share_and_mark


def _received(handle: bytes, senders_library: str) -> bytes:
    if torch.cuda.get_allocator_backend() != "subpool" and not _Opener.installed:
        _Opener(packaged_library() or Path(senders_library)).install()
    return handle


class _Key(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint32), ("access", ctypes.c_uint32), ("device", ctypes.c_uint64))


class _ManagerDesc(ctypes.Structure):
    # The other settings are zero, which is their default.
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("provider", ctypes.c_void_p),
        ("others", ctypes.c_char * 512),
    )


class _Opener:
    """Stands in front of `UntypedStorage._new_shared_cuda`."""

    installed = False

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))
        self._library.subpool_last_error.restype = ctypes.c_char_p
        self._theirs = torch.UntypedStorage._new_shared_cuda
        self._pool_of = functools.cache(self._new_pool)

    def install(self) -> None:
        torch.UntypedStorage._new_shared_cuda = staticmethod(self._open)
        _Opener.installed = True

    def _make(self, name: str, *arguments: object) -> ctypes.c_void_p:
        made = ctypes.c_void_p()
        if self._library[f"subpool_{name}"](*arguments, ctypes.byref(made)) != 0:
            raise RuntimeError(f"subpool: {self._library.subpool_last_error().decode()}")
        return made

    def _new_pool(self, device: int) -> ctypes.c_void_p:
        desc = _ManagerDesc(ctypes.sizeof(_ManagerDesc), self._make("provider_cuda", device, None))
        manager = self._make(
            "manager_create", self._make("context_create", None), ctypes.byref(desc)
        )
        return self._make("pool_get", manager, _Key(type=1))

    def _open(
        self,
        device: int,
        handle: bytes,
        size: int,
        offset: int,
        counter: bytes,
        counter_offset: int,
        event: bytes,
        must_wait: bool,
    ) -> torch.UntypedStorage:
        if not handle.startswith(_OURS):
            rest = size, offset, counter, counter_offset, event, must_wait
            return self._theirs(device, handle, *rest)
        if must_wait:
            torch.cuda.Event.from_ipc_handle(device, event).wait(torch.cuda.current_stream(device))
        ours, ptr = handle.removeprefix(_OURS), ctypes.c_void_p()
        length = ctypes.c_size_t(len(ours))
        imported = self._make("import_open", self._pool_of(device), ours, length, ctypes.byref(ptr))
        storage = torch._C._construct_storage_from_data_pointer(
            (ptr.value or 0) + offset, torch.device("cuda", device), size
        )
        # PyTorch keeps a storage's attributes for as long as any tensor has it.
        storage._subpool_closer = _Closer(
            functools.partial(torch.cuda.synchronize, device),
            functools.partial(self._library.subpool_import_close, imported),
            functools.partial(
                torch.UntypedStorage._release_ipc_counter_cuda, counter, counter_offset
            ),
        )
        return storage


class _Closer:
    """Takes its steps when it is dropped, unless that is in a forked child."""

    def __init__(self, *steps: Callable[[], object]) -> None:
        self._steps, self._current_process, self._process = steps, os.getpid, os.getpid()

    def __del__(self) -> None:
        if self._current_process() == self._process:
            for step in self._steps:
                step()
