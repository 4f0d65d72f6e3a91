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
_ANSWER = "answer:"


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

    def run(self, *arguments: object) -> dict[str, Any]:
        assert self._process.stdout
        print(json.dumps(arguments), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith(_ANSWER):
                return dict(json.loads(line.removeprefix(_ANSWER)))
        raise RuntimeError("a child has failed")

    def end(self) -> None:
        self._process.communicate()


def start(allocators: Sequence[str]) -> list[Child]:
    """Returns once all are ready, so that no import disturbs a measurement."""
    children = [Child(allocator) for allocator in allocators]
    for child in children:
        child.run()
    return children


def serve_if_child(run: Callable[..., dict[str, Any]]) -> None:
    """In a child, calls `run` with the arguments of `Child.run`, and exits."""
    if sys.argv[1:] == ["--child"]:
        for arguments in map(json.loads, sys.stdin):
            print(_ANSWER, json.dumps(run(*arguments) if arguments else {}), flush=True)
        sys.exit()
