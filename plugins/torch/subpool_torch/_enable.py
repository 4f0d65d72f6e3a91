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
from ._pool import Pool
from ._shim import Shim

_Path = str | os.PathLike[str]


@dataclass
class _Process:
    shim: Shim | None = None
    # Until the program itself has called `enable`, its call may still choose the settings.
    has_called_enable: bool = False


_process = _Process()


def enable(
    library: _Path | None = None,
    *,
    max_size: int | None = None,
    log: _Path | None = None,
    share_between_streams: bool = False,
) -> Pool:
    """Make subpool the allocator of this process. Call it before the first CUDA tensor.

    `max_size` caps the reserved bytes over all devices. `log` is a file to record every call in,
    for `subpool replay`. `library` is a `libsubpool_torch.so` to use in place of the package's.

    With `share_between_streams`, memory that one stream has freed can go to another once the whole
    device has caught up. Use it only if no library but PyTorch captures graphs in this process.
    """
    if _process.has_called_enable and not torch.cuda.is_initialized():
        raise RuntimeError("subpool: it is already enabled")
    pool = start(library, max_size, log, share_between_streams)
    _process.has_called_enable = True
    return pool


def start(
    library: _Path | None,
    max_size: int | None = None,
    log: _Path | None = None,
    share_between_streams: bool = False,
) -> Pool:
    """Enable subpool on behalf of the program."""
    if torch.cuda.is_initialized():
        raise RuntimeError("subpool: CUDA is already in use; call enable() before any CUDA tensor")
    if max_size is not None and not 0 < max_size < 1 << 64:
        raise ValueError(f"max_size is {max_size}, which is not above zero, or is too large")
    if _process.shim is None:
        _process.shim = Shim(None if library is None else Path(library).absolute())
        atexit.register(_process.shim.call, "flush_log")
        _pass_on_to_children(_process.shim.library)
        _sharing.mark_sent_handles(_process.shim.library)
    path = None if log is None else os.fsencode(log)
    _process.shim.call(
        "start", ctypes.c_size_t(max_size or 0), path, ctypes.c_bool(share_between_streams)
    )
    _settings.announce(_process.shim.last_settings())
    return Pool(_process.shim)


@dataclass
class _Call:
    """Makes a call when it is unpickled."""

    function: Callable[..., object]
    argument: object

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object]]:
        return self.function, (self.argument,)


def _pass_on_to_children(library: Path) -> None:
    """Makes a spawned process enable subpool before anything else."""
    original = multiprocessing.spawn.get_preparation_data

    def with_subpool(name: str) -> dict[str, Any]:
        data = original(name)
        find_us = _Call(multiprocessing.spawn.prepare, {"sys_path": data["sys_path"]})
        return {**data, "subpool": [find_us, _Call(start, library)]}

    multiprocessing.spawn.get_preparation_data = with_subpool
