"""Running the command as a user does."""

import os
import resource
import subprocess
import sys

from tests.models import ROOT

COMMAND = [sys.executable, "-m", "launcher"]
MEMORY_CAP, SECONDS_CAP = 2 * 10**9, 60


def environment(extra=None):
    """This process's variables and `extra`, with the checkout importable from any folder."""
    variables = os.environ | {name: str(value) for name, value in (extra or {}).items()}
    return variables | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), variables.get("PYTHONPATH")]))}


def mindlaunch(*args, stdin=None, cwd=None, env=None, timeout=600, **options):
    """The finished process, with its output as text. `env` is laid over this process's variables."""
    return subprocess.run(
        [*COMMAND, *map(str, args)],
        input=stdin or "",
        cwd=cwd,
        env=environment(env),
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
        **options,
    )


def refusal(*args, status=2, **options):
    """The message with which a command turns down bad input, while its memory and its time are capped."""

    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))

    done = mindlaunch(*args, timeout=SECONDS_CAP, preexec_fn=cap_memory, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr and "out of memory" not in done.stderr, done.stderr
    return done.stderr
