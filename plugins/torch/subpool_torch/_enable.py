"""Switching the allocator on, in this process and in those that it spawns."""

import atexit
import ctypes
import multiprocessing.spawn
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from . import _settings, _sharing
from ._idle import IdleRelease
from ._pool import Pool
from ._shim import Shim

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Options:
    """The arguments of `enable`."""

    max_size: int | None = None
    log: _Path | None = None
    share_between_streams: bool = False
    headroom: int = 0
    release_when_idle: float | None = None
    pinned: bool = True

    def check(self) -> None:
        if self.max_size is not None and not 0 < self.max_size < 1 << 64:
            raise ValueError(
                f"max_size is {self.max_size}, which is not above zero, or is too large"
            )
        if not 0 <= self.headroom < 1 << 64:
            raise ValueError(f"headroom is {self.headroom}, which is below zero, or is too large")
        if self.release_when_idle is not None and not self.release_when_idle >= 0.01:
            raise ValueError(f"release_when_idle is {self.release_when_idle}, not 0.01 s or more")


class _Options(ctypes.Structure):
    _fields_ = (
        ("max_size", ctypes.c_size_t),
        ("headroom", ctypes.c_size_t),
        ("log", ctypes.c_char_p),
        ("shares_streams", ctypes.c_bool),
        ("replaces_pinned", ctypes.c_bool),
    )


@dataclass
class _Process:
    shim: Shim | None = None
    options: Options = Options()
    idle_release: IdleRelease | None = None
    # Until the program itself has called `enable`, its call may still choose the settings.
    has_called_enable: bool = False


_process = _Process()


def enable(
    library: _Path | None = None,
    *,
    max_size: int | None = None,
    log: _Path | None = None,
    share_between_streams: bool = False,
    headroom: int = 0,
    release_when_idle: float | None = None,
    pinned: bool = True,
) -> Pool:
    """Make subpool the allocator of this process. Call it before the first CUDA tensor.

    `max_size` caps the reserved bytes over all devices, and `headroom` leaves that many bytes of
    each free. `log` is a file to record every call in, for `subpool replay`. With `pinned` false,
    pinned host memory stays PyTorch's. `library` is a `libsubpool_torch.so` to use in place of the
    package's.

    With `share_between_streams`, memory that one stream has freed can go to another once the whole
    device has caught up. With `release_when_idle`, a thread empties the cache of a device that has
    no graph, and has had no allocation or free for that many seconds. Use either only if no library
    but PyTorch captures graphs in this process.
    """
    if _process.has_called_enable and not torch.cuda.is_initialized():
        raise RuntimeError("subpool: it is already enabled")
    options = Options(max_size, log, share_between_streams, headroom, release_when_idle, pinned)
    pool = start(library, options)
    _process.has_called_enable = True
    return pool


def start(library: _Path | None, options: Options) -> Pool:
    """Enable subpool on behalf of the program."""
    if torch.cuda.is_initialized():
        raise RuntimeError("subpool: CUDA is already in use; call enable() before any CUDA tensor")
    options.check()
    if _process.shim is None:
        _process.shim = Shim(None if library is None else Path(library).absolute())
        atexit.register(_process.shim.call, "flush_log")
        _pass_on_to_children(_process.shim.library)
        _sharing.mark_sent_handles(_process.shim.library)
    if _process.idle_release is not None:
        _process.idle_release.stop()
    log = None if options.log is None else os.fsencode(options.log)
    shares = options.share_between_streams
    native = _Options(options.max_size or 0, options.headroom, log, shares, options.pinned)
    _process.shim.call("start", ctypes.byref(native))
    _process.options = options
    if options.release_when_idle is not None:
        _process.idle_release = IdleRelease(_process.shim, options.release_when_idle)
    _settings.announce(_process.shim.last_settings())
    return Pool(_process.shim)


@dataclass
class _Call:
    """Makes a call when it is unpickled."""

    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.function, self.arguments


def _pass_on_to_children(library: Path) -> None:
    """Makes a spawned process enable subpool before anything else."""
    original = multiprocessing.spawn.get_preparation_data

    def with_subpool(name: str) -> dict[str, Any]:
        data = original(name)
        find_us = _Call(multiprocessing.spawn.prepare, ({"sys_path": data["sys_path"]},))
        options = Options(pinned=_process.options.pinned)
        return {**data, "subpool": [find_us, _Call(start, (library, options))]}

    multiprocessing.spawn.get_preparation_data = with_subpool
