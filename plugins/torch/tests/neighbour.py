"""The settings for a device that others use too. It enables itself, in a process of its own."""

import subprocess
import sys
import time

import pytest
import subpool_torch
import torch
from common import MIB, block, plain_memory

HEADROOM = 300 * MIB
subpool_torch.enable(headroom=HEADROOM, release_when_idle=0.1, pinned=False)


def stays_reserved(seconds):
    deadline = time.monotonic() + seconds
    while torch.cuda.memory_reserved() and time.monotonic() < deadline:
        time.sleep(0.01)
    return torch.cuda.memory_reserved() > 0


def test_the_headroom_is_left_free():
    room = torch.cuda.mem_get_info()[0] - HEADROOM
    with pytest.raises(torch.OutOfMemoryError, match="headroom"):
        block(room + 100 * MIB)
    with plain_memory(), pytest.raises(torch.OutOfMemoryError, match="headroom"):
        block(room + 100 * MIB)
    with torch.cuda.stream(torch.cuda.Stream()):
        block(room - 100 * MIB)
    held = block(room - 100 * MIB)
    assert torch.cuda.mem_get_info()[0] >= HEADROOM and held.nbytes


def test_an_idle_cache_goes_back_unless_there_is_a_graph():
    block(100 * MIB)
    assert not stays_reserved(30)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        time.sleep(0.5)
    block(100 * MIB)
    assert stays_reserved(1)
    del graph
    assert not stays_reserved(30)


NEIGHBOUR = """
import sys, subpool_torch, torch
subpool_torch.enable(release_when_idle=0.1)
for size in sys.stdin:
    print(torch.ones(int(size), dtype=torch.uint8, device="cuda")[-1].item(), flush=True)
"""


@pytest.mark.kernels
def test_two_processes_take_turns_at_60_percent_of_the_device():
    size = torch.cuda.mem_get_info()[1] * 6 // 10

    def wait_for_room():
        deadline = time.monotonic() + 30
        while torch.cuda.mem_get_info()[0] < size + 2 * HEADROOM:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], text=True, **pipes) as neighbour:
        for _ in range(2):
            assert block(size).fill_(2)[-1].item() == 2
            wait_for_room()
            print(size, file=neighbour.stdin, flush=True)
            assert neighbour.stdout.readline() == "1\n"
            wait_for_room()
    assert neighbour.returncode == 0


def test_pinned_memory_can_stay_pytorchs():
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    host = torch.empty(33 * MIB, dtype=torch.uint8, pin_memory=True)
    assert (
        torch.cuda.host_memory_stats()["allocated_bytes.current"] - before == 64 * MIB > host.nbytes
    )
