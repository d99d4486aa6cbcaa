import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.models import ROOT, SMOLLM2

UNTIMED = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("seeded", derandomize=True, database=None, max_examples=40, **UNTIMED)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # importing and compiling make millions of objects, and little garbage
# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would then wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tests' processes outnumber the cores, so a thread that spins while it waits takes another test's time.
os.environ |= {"GOMP_SPINCOUNT": "0", "OPENBLAS_NUM_THREADS": "1"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of subprocesses would compile the package


def pytest_addoption(parser):
    parser.addoption("--kernels", help="fail unless the CPU backend chooses these kernels, such as AVX2")


def pytest_sessionstart(session):
    if expected := session.config.getoption("--kernels"):
        from launcher.backends.cpu.kernels.instructions import CPU

        if expected != CPU.name:
            raise pytest.UsageError(f"the backend chose the {CPU.name} kernels, and not the {expected} ones")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In parallel, a file stays in one process with its fixtures, and two folders do as well.

    The cluster tests share a network. The CPU backend's come first and compile the kernels once, for all processes.
    """
    items.sort(key=lambda item: item.path.parent.name != "cpu")
    for item in items:
        folder = item.path.parent.name
        group = folder if folder in ("cluster", "cpu") else f"{folder}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
        if "smollm2" in item.fixturenames:
            item.add_marker(pytest.mark.real_model)


def pytest_collection_finish():
    """MindSpore and transformers hold millions of objects, which every full garbage collection would visit again."""
    gc.freeze()


@pytest.fixture(scope="session")
def fixtures():
    """Other people's tokenizers, vectors and data sets, which are not part of the project."""
    folder = Path(os.environ.get("MINDLAUNCH_FIXTURES", ROOT.parent / "shared/fixtures"))
    if not folder.is_dir():
        pytest.skip("no third-party fixtures: set MINDLAUNCH_FIXTURES to their folder")
    return folder


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a real model, downloaded once."""
    from launcher.checkpoint.folder import find_folder

    return find_folder(SMOLLM2, weights=True)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A two-layer Qwen3 with random weights, a small tokenizer and a chat template."""
    from tests.models import write_model, write_tokenizer

    folder = tmp_path_factory.mktemp("tiny")
    write_tokenizer(folder)
    return write_model(folder)
