"""Running the command as a user does."""

import os
import subprocess
import sys

from tests.models import ROOT

COMMAND = [sys.executable, "-m", "launcher"]


def environment(extra=None):
    """This process's variables and `extra`, with the checkout importable from any folder."""
    variables = os.environ | {name: str(value) for name, value in (extra or {}).items()}
    return variables | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), variables.get("PYTHONPATH")]))}


def mindlaunch(*args, stdin=None, cwd=None, env=None):
    """The finished process, with its output as text. `env` is laid over this process's variables."""
    return subprocess.run(
        [*COMMAND, *map(str, args)],
        input=stdin or "",
        cwd=cwd,
        env=environment(env),
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
