from textwrap import dedent

import pytest

from launcher import InputError, load_config


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes YAML under a short relative name, as messages will show it."""
    monkeypatch.chdir(tmp_path)

    def write(text, name="job.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())
        return name

    return write


@pytest.fixture
def load(write):
    return lambda text, overrides=None: load_config(write(text), overrides)


@pytest.fixture
def refusal(load):
    """The message that a config is refused with."""

    def refusal(text, overrides=None):
        with pytest.raises(InputError) as raised:
            load(text, overrides)
        return str(raised.value)

    return refusal
