"""A fresh process for each allocator, since a process can have only one."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

# Each allocator's arguments for Python, and its PYTORCH_CUDA_ALLOC_CONF.
ALLOCATORS: dict[str, tuple[list[str], str]] = {
    "default": ([], ""),
    "subpool": (["-m", "subpool_torch"], ""),
    "subpool-shared": (["-m", "subpool_torch", "--share-between-streams"], ""),
    "expandable": ([], "expandable_segments:True"),
    "cudaMallocAsync": ([], "backend:cudaMallocAsync"),
}


class Child:
    """This script again. It does its imports at once, and leaves the GPU alone until `run`."""

    def __init__(self, allocator: str) -> None:
        arguments, settings = ALLOCATORS[allocator]
        variables = {"PYTORCH_CUDA_ALLOC_CONF": settings, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        self._process = subprocess.Popen(
            [sys.executable, *arguments, sys.argv[0], "--child"],
            env={**os.environ, **{name: value for name, value in variables.items() if value}},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def wait_until_ready(self) -> None:
        assert self._process.stdout
        self._process.stdout.readline()

    def run(self, *arguments: object) -> dict[str, Any]:
        output = self._process.communicate(json.dumps(arguments))[0]
        if self._process.returncode != 0:
            raise RuntimeError(f"{arguments[0]} has failed")
        return dict(json.loads(output.splitlines()[-1]))


def start(allocators: Sequence[str]) -> list[Child]:
    """Returns once all are ready, so that no import disturbs a measurement."""
    children = [Child(allocator) for allocator in allocators]
    for child in children:
        child.wait_until_ready()
    return children


def serve_if_child(run: Callable[..., dict[str, Any]]) -> None:
    """In a child, calls `run` with the arguments of `Child.run`, and exits."""
    if sys.argv[1:] == ["--child"]:
        print("ready", flush=True)
        for arguments in sys.stdin:
            print(json.dumps(run(*json.loads(arguments))))
        sys.exit()
