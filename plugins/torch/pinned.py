"""Compares allocators of pinned memory: its footprint, the time to pin, and a copy's speed."""

import argparse
import collections
import random
import subprocess
import sys
import time
from collections.abc import Iterator

import torch

MIB = 1 << 20
ALLOCATORS = {"default": [], "subpool": ["-m", "subpool_torch"]}


def pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def weights() -> Iterator[list[torch.Tensor]]:
    """The fp16 matrices of eight layers of a Llama with 7 billion weights."""
    yield [pinned(2 * 4096 * width) for width in ([4096] * 4 + [11008] * 3) * 8]


def batches() -> Iterator[list[torch.Tensor]]:
    """A queue of eight batches of 8 to 256 MiB, through which 200 pass."""
    sizes, queue = random.Random(0), collections.deque[torch.Tensor]()
    for _ in range(200):
        if len(queue) == 8:
            queue.popleft()
        queue.append(pinned(sizes.randint(8 * MIB, 256 * MIB)))
        yield list(queue)


JOBS = {"weights": weights, "batches": batches}


def measure(job: str) -> str:
    on_device = torch.empty(32 * MIB, dtype=torch.uint8, device="cuda")
    started = time.perf_counter()
    live = max(map(lambda held: sum(each.nbytes for each in held), JOBS[job]()))
    pinning = time.perf_counter() - started
    reserved = torch.cuda.host_memory_stats()["allocated_bytes.peak"]

    host, started = pinned(on_device.nbytes), time.perf_counter()
    for _ in range(100):
        on_device.copy_(host, non_blocking=True)
    torch.cuda.synchronize()
    speed = 100 * host.nbytes / (time.perf_counter() - started) / 1e9
    return f"{reserved / live:.3f} | {pinning:.2f} | {speed:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", choices=JOBS, help=argparse.SUPPRESS)
    if job := parser.parse_args().child:
        return print(measure(job))
    print("| Job | Allocator | Pinned over live | Seconds to pin | Copies, GB/s |")
    for job in JOBS:
        for name, arguments in ALLOCATORS.items():
            command = [sys.executable, *arguments, __file__, "--child", job]
            print(f"| {job} | {name} | {subprocess.check_output(command, text=True).strip()} |")


if __name__ == "__main__":
    main()
