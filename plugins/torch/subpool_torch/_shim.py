"""The C++ between PyTorch and the C library. PyTorch's ABI changes, so it is compiled for each."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

_PACKAGE = Path(__file__).parent
_VERSIONS = [f"2.{minor}" for minor in range(11, 17)]


class Shim:
    """The compiled shim, loaded over a library."""

    def __init__(self, library: Path | None) -> None:
        compiled = _compiled_shim()
        found = library or packaged_library()
        if found is None:
            raise RuntimeError(
                "subpool: this copy of subpool_torch has no library; install it with pip, or pass "
                "enable() the path of libsubpool_torch.so"
            )
        self.library = found
        if not hasattr(ctypes.CDLL(str(found), os.RTLD_GLOBAL), "subpool_provider_nearest_node"):
            raise RuntimeError(f"subpool: {found} is not this version's library; rebuild it")
        self._functions = ctypes.CDLL(str(compiled))

    def call(self, name: str, *arguments: object) -> None:
        """Call a function of `entry.cpp`, and raise its error."""
        function = self._functions[f"subpool_torch_{name}"]
        function.restype = ctypes.c_char_p
        if message := function(*arguments):
            is_shortage = message.startswith(b"CUDA out of memory")
            error = torch.OutOfMemoryError if is_shortage else RuntimeError
            raise error(message.decode(errors="replace"))

    def last_settings(self) -> str:
        """What PyTorch's settings for its allocator were last set to."""
        settings = ctypes.c_char_p()
        self.call("last_settings", ctypes.byref(settings))
        return (settings.value or b"").decode()


def packaged_library() -> Path | None:
    return next(_PACKAGE.glob("libsubpool*.so"), None)


def _cuda_headers() -> list[Path]:
    """Those that came with PyTorch, Triton's for what they lack, and then a toolkit's."""
    major = str(torch.version.cuda).split(".")[0]
    wheels = (f"nvidia/cu{major}", "nvidia/cuda_runtime", "triton/backends/nvidia")
    roots = [Path(folder, wheel) for wheel in wheels for folder in sys.path]
    roots.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")))
    folders = [root / "include" for root in roots if (root / "include").is_dir()]
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        if not any((folder / header).exists() for folder in folders):
            raise RuntimeError(f"subpool: cannot find {header}; set CUDA_HOME to a CUDA toolkit")
    return folders


def _compiled_shim() -> Path:
    if ".".join(torch.__version__.split(".")[:2]) not in _VERSIONS:
        raise RuntimeError(
            f"subpool: PyTorch {torch.__version__} is not supported; install one from "
            f"{_VERSIONS[0]} to {_VERSIONS[-1]}, or a newer subpool_torch"
        )
    if torch.version.cuda is None or sys.platform != "linux":
        raise RuntimeError("subpool: install a build of PyTorch for CUDA on Linux")
    return build(sorted((_PACKAGE / "shim").iterdir()), "torch", "-O2", "-fvisibility=hidden")


def build(sources: list[Path], name: str, *flags: str) -> Path:
    """A library of these sources and headers for this PyTorch, from the cache if it is there."""
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version}".encode())
    digest.update(f"{torch.version.cuda} {torch.compiled_with_cxx11_abi()}".encode())
    for source in sources:
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "subpool")
    path = cache / f"{name}-{digest.hexdigest()[:16]}.so"
    if not path.exists():
        try:
            cache.mkdir(parents=True, exist_ok=True)
            # Several processes may start at once.
            with tempfile.TemporaryDirectory(dir=cache) as work:
                _compile(sources, flags, Path(work, path.name)).replace(path)
        except OSError as error:
            raise RuntimeError(f"subpool: {error}; set XDG_CACHE_HOME to a folder") from error
    return path


def _compile(sources: list[Path], flags: tuple[str, ...], output: Path) -> Path:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    home = Path(torch.__file__).parent
    command = [
        *compiler,
        *("-std=c++20", "-shared", "-fPIC", *flags),
        f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}",
        *(f"-isystem{folder}" for folder in [home / "include", *_cuda_headers()]),
        *(str(source) for source in sources if source.suffix == ".cpp"),
        *(f"-L{home / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu", f"-o{output}"),
    ]
    advice = "it needs a C++20 compiler once: install g++ 11 or later, or name one in CXX"
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise RuntimeError(f"subpool: cannot run {compiler[0]}; {advice}") from error
    if result.returncode != 0:
        raise RuntimeError(f"subpool: {compiler[0]} failed; {advice}\n{result.stderr[:4000]}")
    return output
