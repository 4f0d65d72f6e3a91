"""Compares what single calls cost on each allocator, each in a fresh process."""

import argparse
import collections
import ctypes
import random
import statistics
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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


LIVE, PAIRS = 128, 20_000


def replace_in_python(threads: int, slots: list[int], sizes: list[int]) -> None:
    def replace(_: int) -> None:
        # Until a thread has a context, each question about its device is slow.
        torch.cuda.synchronize()
        tensors = {}
        for slot, size in zip(slots, sizes, strict=True):
            tensors[slot] = block(size)

    with ThreadPoolExecutor(threads) as running:
        list(running.map(replace, range(threads)))


def replace_in_cpp(library: ctypes.CDLL, threads: int, slots: list[int], sizes: list[int]) -> None:
    counts = map(ctypes.c_size_t, (threads, LIVE, len(sizes)))
    arrays = (ctypes.create_string_buffer(array("q", each).tobytes()) for each in (slots, sizes))
    library.replace_tensors(*counts, *arrays)


def empty() -> Figures:
    """Each thread has 128 tensors of log-uniform sizes, and replaces them at random."""
    library = ctypes.CDLL(str(build([Path(__file__).with_name("empty.cpp")], "empty", "-O2")))
    callers: dict[str, Callable[[int, list[int], list[int]], None]] = {
        "Python": replace_in_python,
        "C++": partial(replace_in_cpp, library),
    }
    block(1)
    figures, draws = {}, random.Random(0)
    for kind, least, most in (("small", 9, 20), ("large", 20, 26)):
        for threads in (1, 8):
            slots = [draws.randrange(LIVE) for _ in range(PAIRS * 2 // (threads + 1))]
            sizes = [int(2 ** draws.uniform(least, most)) for _ in slots]
            for language, replace in callers.items():
                nanos = 1e9 * seconds(partial(replace, threads, slots, sizes), 7)
                figures[f"{kind}, {threads} of {language}: ns"] = nanos / threads / len(slots)
    return figures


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


# With the allocators that can do it.
MEASURES: dict[str, tuple[Callable[[], Figures], list[str]]] = {
    "empty": (empty, ["default", "subpool", "expandable"]),
    "sleep": (sleep, ["subpool"]),
    "share": (share, ["default", "subpool"]),
    "pinned-weights": (partial(pin, weights), ["default", "subpool"]),
    "pinned-batches": (partial(pin, batches), ["default", "subpool"]),
}


def main() -> None:
    children.serve_if_child(lambda name: MEASURES[name][0]())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    runs = [(name, each) for name in parser.parse_args().measures for each in MEASURES[name][1]]
    for (name, allocator), child in zip(
        runs, children.start([run[1] for run in runs]), strict=True
    ):
        for figure, value in child.run(name).items():
            print(f"| {name} | {allocator} | {figure} | {value:.4g} |", flush=True)


if __name__ == "__main__":
    main()
