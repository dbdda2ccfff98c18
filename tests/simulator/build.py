"""Compiles the device's C++ once for each version of its sources and of torch."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch

SOURCES = Path(__file__).with_name("csrc")
CACHE = Path(__file__).parents[2] / "build" / "simulator"
# The C++ implements interfaces of torch that change between minor versions.
TORCH = "2.13"
# The tests' tensors are small, so optimising costs more time than it saves.
_FLAGS = ("-std=c++20", "-O0", "-shared", "-fPIC", "-fvisibility=hidden", "-Wno-interference-size")


def why_unavailable():
    """Why the simulator cannot be built here, or None if it can."""
    if not torch.__version__.startswith(f"{TORCH}."):
        return f"The simulator is written for torch {TORCH}, and this is torch {torch.__version__}."
    if not shutil.which(_compiler()):
        return f"The simulator needs a C++20 compiler, and {_compiler()} was not found. Install g++, or set CXX."
    return None


def library(sources=SOURCES, cache=CACHE):
    """The path of the built library. Of several processes that ask at once, one builds and the others wait for it."""
    texts = [path.read_text() for path in sorted(sources.iterdir()) if path.suffix in (".h", ".cpp")]
    key = hashlib.sha256(repr((texts, torch.__version__, _FLAGS)).encode()).hexdigest()[:12]
    built = cache / f"device-{key}.so"
    if built.exists():
        return built
    if reason := why_unavailable():
        raise RuntimeError(reason)
    cache.mkdir(parents=True, exist_ok=True)
    with _locked(cache):
        if not built.exists():
            # Renamed only when whole, so that an interrupted build is not taken for a library.
            partial = built.with_suffix(".partial")
            _compile(sources / "device.cpp", partial)
            partial.rename(built)
    return built


def _compiler():
    return os.environ.get("CXX", "g++")


@contextlib.contextmanager
def _locked(folder):
    """The lock is on the folder itself and ends with its process, so there is no lock file to go stale."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _compile(source, output):
    root = Path(torch.__file__).parent
    with_torch = [f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run([_compiler(), source, *_FLAGS, *with_torch, "-o", output], check=True)
