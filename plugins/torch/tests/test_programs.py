"""Runs the programs beside it on both allocators: on a GPU, and on a stand-in for one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from subpool_torch._shim import _cuda_headers

HERE = Path(__file__).parent
ORDINARY = sorted(path.name for path in HERE.glob("*_programs.py") if path.stem != "test_programs")
RUNS = {
    "default": ["-m", "pytest", *ORDINARY],
    "subpool": ["-m", "subpool_torch", "-m", "pytest", *ORDINARY],
    "extras": ["-m", "pytest", "extras.py"],
    "shared_streams": ["-m", "pytest", "shared_streams.py"],
    "neighbour": ["-m", "pytest", "neighbour.py"],
}


def run(arguments, **variables):
    command = [sys.executable, *arguments, "-q", "-rs", "--tb=short", "-p", "no:cacheprovider"]
    assert subprocess.run(command, cwd=HERE, env=os.environ | variables).returncode == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("name", RUNS)
def test_on_a_gpu(name):
    run(RUNS[name])


def stand_in(folder, *flags):
    library = folder / "libcuda.so.1"
    headers = [f"-I{folder}" for folder in _cuda_headers()]
    command = ["cc", "-O1", "-shared", "-fPIC", f"-Wl,-Bsymbolic,-soname,{library.name}", *flags]
    subprocess.run([*command, *headers, HERE / "stand_in.c", "-o", library], check=True)
    return str(library)


@pytest.mark.parametrize("name", RUNS)
def test_on_the_stand_in(name, tmp_path):
    run([*RUNS[name], "-m", "not kernels"], LD_PRELOAD=stand_in(tmp_path))


def test_on_a_driver_with_no_event_for_the_whole_device(tmp_path):
    run([*RUNS["shared_streams"], "-k", "older"], LD_PRELOAD=stand_in(tmp_path, "-DOLD_DRIVER"))


def test_on_a_driver_whose_host_pages_no_child_inherits(tmp_path):
    variables = {"LD_PRELOAD": stand_in(tmp_path), "STAND_IN_PAGES_NOT_INHERITED": "1"}
    run([*RUNS["extras"], "-k", "forked_worker_can_read"], **variables)
