"""Enabling, and what it says when it cannot. None of it needs a GPU."""

import os
import subprocess
import sys

import pytest


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_a_script_runs_unchanged_and_may_still_call_enable(tmp_path):
    (tmp_path / "beside.py").write_text("")
    (tmp_path / "a script.py").write_text(
        "import sys, beside, subpool_torch, torch\n"
        "print(__name__, sys.argv[1:], torch.cuda.get_allocator_backend())\n"
        "print(subpool_torch.enable(max_size=1 << 30).counters()['reserved'])\n"
        "sys.exit(7)"
    )
    result = python("-m", "subpool_torch", tmp_path / "a script.py", "--log", "-m")
    assert (result.returncode, result.stdout) == (7, "__main__ ['--log', '-m'] subpool\n0\n")


def test_a_missing_script_is_named():
    result = python("-m", "subpool_torch", "nothing.py")
    assert result.returncode == 2 and "there is no script 'nothing.py'" in result.stderr


def test_each_refusal_says_what_to_do(tmp_path, monkeypatch):
    import subpool_torch
    import torch

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for compiler in ("no-such-compiler", "false"):
        monkeypatch.setenv("CXX", compiler)
        with pytest.raises(RuntimeError, match=f"{compiler}.*install g\\+\\+"):
            subpool_torch.enable()
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    with pytest.raises(RuntimeError, match="set XDG_CACHE_HOME"):
        subpool_torch.enable()
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(RuntimeError, match="PyTorch for CUDA"):
        subpool_torch.enable()
    monkeypatch.setattr(torch, "__version__", "2.1.0")
    with pytest.raises(RuntimeError, match="2.1.0 is not supported; install one from 2.11"):
        subpool_torch.enable()
    with pytest.raises(ValueError, match="max_size is 0"):
        subpool_torch.enable(max_size=0)


def test_a_bad_log_and_a_second_call_are_refused(tmp_path):
    result = python(
        "-c",
        "import subpool_torch, sys\n"
        "for log in sys.argv[1], None, None:\n"
        "    try: subpool_torch.enable(log=log)\n"
        "    except RuntimeError as error: print(error)",
        tmp_path / "no" / "log.csv",
    )
    first, second = result.stdout.splitlines()
    assert "cannot create the log" in first and "already enabled" in second


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("", "expandable_segments:True"),
        ("backend:native,max_split_size_mb:64", "max_split_size_mb:64,expandable_segments:True"),
        ("expandable_segments:False", "expandable_segments:False"),
    ],
)
def test_the_users_settings_are_kept(before, expected):
    code = "import os, subpool_torch as s; s.enable(); print(os.getenv('PYTORCH_CUDA_ALLOC_CONF'))"
    assert python("-c", code, PYTORCH_ALLOC_CONF=before).stdout == f"{expected}\n"
