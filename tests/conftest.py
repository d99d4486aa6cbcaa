import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from tests.models import ROOT, SMOLLM2

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would then wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In parallel, a file stays in one process with its fixtures. So do all cluster tests, which share a network."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("cluster" if item.path.parent.name == "cluster" else item.path.stem))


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
