"""Telling libraries what kind of memory they get.

NCCL, UCX and vLLM treat memory that is mapped page by page apart from that of `cudaMalloc`, and go
by the setting `expandable_segments`, in PyTorch or in the environment.
"""

import os
import re

import torch

# PyTorch reads the first that is set, and libraries read either.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def announce(last: str) -> None:
    """Make the setting say true, unless the program has given it a value.

    `last` is what PyTorch's settings were last set to, by the environment or by a call.
    """
    _apply(last or _from_environment(None))
    announced = os.environ[_VARIABLES[0]]

    def follow_environment() -> None:
        if changed := _from_environment(announced):
            _apply(changed)

    # A script may still set the variables itself, until it first uses CUDA.
    torch.cuda._lazy_call(follow_environment)
    # NCCL registers the buffers of a graph once, and hangs if their pages change.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


def _from_environment(other_than: str | None) -> str:
    values = (os.environ.get(name) for name in _VARIABLES)
    return next((value for value in values if value and value != other_than), "")


def _apply(settings: str) -> None:
    # PyTorch refuses a backend that is not the one in use.
    parts = [part for part in settings.split(",") if not re.match(r"\s*(backend\s*:|$)", part)]
    if not any(re.match(r"\s*expandable_segments\s*:", part) for part in parts):
        parts.append("expandable_segments:True")
    # The environment comes first, as PyTorch's first use of its settings reads that too.
    os.environ.update(dict.fromkeys(_VARIABLES, ",".join(parts)))
    torch._C._accelerator_setAllocatorSettings(",".join(parts))
