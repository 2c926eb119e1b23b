"""`nccl` runs a test on the stand-in of queued.cpp, and under `make test-gpu` on real NCCL."""

import fcntl
import hashlib
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

# torch's default makes the watchdog sleep for a minute before it ends the process.
ON_GPU = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "50"}
BY_WORK = ("future", "ddp", "guarded", "ahead")  # the last two only so that blocking calls are tested too


@pytest.fixture(scope="session")
def stand_in(pytestconfig, tmp_path_factory):
    """Return the environment that selects the stand-in, which is built once for each source and torch."""
    source, package = Path(__file__).with_name("queued.cpp"), Path(torch.__file__).parent
    identity = hashlib.sha256(source.read_bytes() + f"{package} {torch.__version__}".encode()).hexdigest()
    make_folder = pytestconfig.cache.mkdir if hasattr(pytestconfig, "cache") else tmp_path_factory.mktemp
    folder = make_folder(f"queued-{identity[:12]}")
    with source.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "queued.so").exists():
            includes = [f"-isystem{path}" for path in (package / "include", sysconfig.get_path("include"))]
            libraries = [
                f"-L{package}/lib",
                f"-Wl,-rpath,{package}/lib",
                "-ltorch_python",
                "-ltorch_cpu",
                "-lc10",
            ]
            command = ["g++", "-std=c++20", "-shared", "-fPIC", *includes, source, *libraries]
            subprocess.run([*command, "-o", folder / "partial"], check=True)
            (folder / "partial").rename(folder / "queued.so")
    return {"QUEUED": str(folder)}


@pytest.fixture
def gpu():
    if not (torch.cuda.device_count() and torch.distributed.is_nccl_available()):
        pytest.skip("needs a GPU, and a build of torch with NCCL")
    return ON_GPU


@pytest.fixture
def events(stand_in):
    """The stand-in again, followed by the code for CUDA's events instead of by its Work objects."""
    return stand_in | {"QUEUED_EVENTS": "1"}


@pytest.fixture(
    params=[pytest.param("events", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def nccl(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def nccl_for(nccl, request):
    """The stand-in cannot see a wait on a future, so its events would miss those."""
    return lambda way: request.getfixturevalue("stand_in") if "QUEUED" in nccl and way in BY_WORK else nccl
