"""The shell's side of a submission: the lines that start a worker, and calls to a scheduler's client."""

import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from launcher.cluster.submission import Submission
from launcher.config.sections.cluster import Cluster
from launcher.errors import InputError, JobError

CLIENT_TIMEOUT_SECONDS = 120
PACKAGE_ROOT = Path(__file__).parents[2]


def preamble(job: Submission, cluster: Cluster) -> list[str]:
    """Lines of bash that prepare a node. The user's text is quoted, except for `cluster.setup`."""
    lines = [f"cd {shlex.quote(job.directory)} || exit"]
    if job.scheduler != "kubernetes" and (PACKAGE_ROOT / "pyproject.toml").exists():  # a checkout, maybe not installed
        lines.append(f'export PYTHONPATH={shlex.quote(str(PACKAGE_ROOT))}"${{PYTHONPATH:+:$PYTHONPATH}}"')
    if not job.on_ascend:  # left by an image or a login shell, these would give every worker the same rank
        lines.append("unset RANK_ID RANK_SIZE MS_ROLE MS_NODE_ID MS_NODE_RANK")
    # Not `set -e`, under which vendors' environment scripts often stop half-way.
    return lines + [f"{{ {command}\n}} || exit" for command in cluster.setup]


def worker_command(job: Submission) -> str:
    return shlex.join([*job.module("launcher.cluster.supervisor"), str(job.folder)])


def node_command(job: Submission) -> str:
    """To be followed by the node's rank, and the address and port of node 0."""
    return shlex.join([*job.module("launcher.cluster.node"), str(job.folder)])


def call(*command: str, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """What a scheduler's client prints. JobError if it fails."""
    try:
        result = subprocess.run(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=CLIENT_TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise InputError(f"{command[0]} is not on PATH", fix="run this on a machine that reaches the cluster") from None
    except subprocess.TimeoutExpired:
        raise JobError(f"{command[0]} gave no answer in {CLIENT_TIMEOUT_SECONDS} s") from None
    if result.returncode:
        raise JobError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout
