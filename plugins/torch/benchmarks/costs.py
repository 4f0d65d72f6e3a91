"""Compares what single calls cost on each allocator, each in a fresh process."""

import argparse
import collections
import ctypes
import itertools
import random
import statistics
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path

import children
import subpool_torch
import torch
from subpool_torch._shim import build

MIB, GIB = 1 << 20, 1 << 30
Figures = dict[str, float]


def seconds(call: Callable[[], object], runs: int = 1) -> float:
    """The median."""
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def block(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


LIVE, PAIRS = 128, 16_000


def replace_in_python(threads: int, slots: list[int], sizes: list[int]) -> None:
    def replace(_: int) -> None:
        # Until a thread has a context, each question about its device is slow.
        torch.cuda.synchronize()
        tensors = {}
        for slot, size in zip(slots, sizes, strict=True):
            tensors[slot] = block(size)

    with ThreadPoolExecutor(threads) as running:
        list(running.map(replace, range(threads)))


@cache
def cpp() -> ctypes.CDLL:
    return ctypes.CDLL(str(build([Path(__file__).with_name("empty.cpp")], "empty", "-O2")))


def replace_in_cpp(threads: int, slots: list[int], sizes: list[int]) -> None:
    counts = map(ctypes.c_size_t, (threads, LIVE, len(sizes)))
    arrays = (ctypes.create_string_buffer(array("q", each).tobytes()) for each in (slots, sizes))
    cpp().replace_tensors(*counts, *arrays)


SIZES = {"small": (9, 20), "large": (20, 26)}


def empty(kind: str, threads: int, language: str) -> Figures:
    """Each thread has 128 tensors of log-uniform sizes, and replaces them at random."""
    draws = random.Random(0)
    slots = [draws.randrange(LIVE) for _ in range(PAIRS // threads)]
    sizes = [int(2 ** draws.uniform(*SIZES[kind])) for _ in slots]
    replace = replace_in_python if language == "Python" else replace_in_cpp
    return {"ns": 1e9 * seconds(partial(replace, threads, slots, sizes)) / PAIRS}


def sleep() -> Figures:
    """32 GiB in tensors of 256 MiB sleep with no contents, and wake."""
    pool = subpool_torch.enable()
    _held = [block(256 * MIB) for _ in range(128)]

    def sleep_and_wake() -> None:
        pool.sleep(keep_contents=False)
        pool.wake()

    return {"s": seconds(sleep_and_wake, 3)}


def receive(connection: Connection) -> None:
    block(1)
    connection.send("ready")
    while (tensor := connection.recv()) is not None:
        connection.send(tensor.nbytes)
        del tensor
        connection.send("closed")


def share() -> Figures:
    """A tensor of 8 GiB is sent to another process, which opens it."""
    processes = torch.multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    (receiver := processes.Process(target=receive, args=(theirs,))).start()
    times = []
    for tensor in [block(8 * GIB) for _ in range(3)]:
        ours.recv()
        times.append(seconds(partial(ours.send, tensor)) + seconds(ours.recv))
    ours.send(None)
    receiver.join()
    return {"s": statistics.median(times)}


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


def pin(job: Callable[[], Iterator[list[torch.Tensor]]]) -> Figures:
    on_device = block(32 * MIB)
    started = time.perf_counter()
    live = max(map(lambda held: sum(each.nbytes for each in held), job()))
    pinning = time.perf_counter() - started
    reserved = torch.cuda.host_memory_stats()["allocated_bytes.peak"]

    host = pinned(on_device.nbytes)

    def copy() -> None:
        for _ in range(50):
            on_device.copy_(host, non_blocking=True)
        torch.cuda.synchronize()

    speed = 50 * host.nbytes / seconds(copy, 5) / 1e9
    return {"pinned over live": reserved / live, "s to pin": pinning, "GB/s of copies": speed}


MEASURES: dict[str, Callable[..., Figures]] = {
    "empty": empty,
    "sleep": sleep,
    "share": share,
    "pinned-weights": partial(pin, weights),
    "pinned-batches": partial(pin, batches),
}
WARM_UP_SECONDS, ROUNDS = 2, 11


def compare_empty(processes: dict[str, children.Child]) -> None:
    """Once each allocator has stopped growing or moving pages, they take turns."""
    for kind, threads in itertools.product(SIZES, (1, 8)):
        for child in processes.values():
            started = time.monotonic()
            while kind == "large" and time.monotonic() < started + WARM_UP_SECONDS:
                child.run("empty", kind, threads, "C++")
        for language in ("Python", "C++"):
            arguments = "empty", kind, threads, language
            rounds = [[each.run(*arguments) for each in processes.values()] for _ in range(ROUNDS)]
            for allocator, runs in zip(processes, zip(*rounds, strict=True), strict=True):
                nanos = statistics.median(run["ns"] for run in runs)
                print(
                    f"| empty | {allocator} | {kind}, {threads} of {language}: ns | {nanos:.0f} |"
                )


def main() -> None:
    children.serve_if_child(lambda name, *arguments: MEASURES[name](*arguments))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    for name in parser.parse_args().measures:
        allocators = ["subpool"] if name == "sleep" else ["default", "subpool"]
        processes = dict(zip(allocators, children.start(allocators), strict=True))
        if name == "empty":
            compare_empty(processes)
        for allocator, child in processes.items():
            for figure, value in ({} if name == "empty" else child.run(name)).items():
                print(f"| {name} | {allocator} | {figure} | {value:.4g} |")
            child.end()


if __name__ == "__main__":
    main()
