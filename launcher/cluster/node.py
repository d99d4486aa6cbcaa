"""Starts the workers of one node through msrun, and passes on a SIGTERM, which msrun does not.

Run as `python -m launcher.cluster.node SUBMISSION_FOLDER NODE_RANK MASTER_ADDRESS [MASTER_PORT]`.
"""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.cluster.submission import GRACE_SECONDS, TERMINATED, Failure, Submission
from launcher.errors import InputError

MSRUN = "from mindspore.parallel.cluster.run import main; main()"
# msrun runs only a `python` from PATH, which need not be ours. This takes a directory and a command to run in it.
EXEC_IN_DIRECTORY = [
    "python3",
    "-I",
    "-c",
    "import os, sys; os.chdir(sys.argv[1]); os.execvp(sys.argv[2], sys.argv[2:])",
]
CLUSTER_TIMEOUT_SECONDS = 7200  # the other nodes may still be pulling an image


def run_node(job: Submission, rank: str, address: str, port: str | None = None) -> int:
    options = {
        "worker_num": job.workers,
        "local_worker_num": job.workers_per_node,
        "node_rank": rank,
        "master_addr": address,
        "master_port": port or _free_port(),
        "log_dir": f"logs/msrun-{rank}",  # relative, because msrun pastes it unquoted into a shell command
        "cluster_time_out": CLUSTER_TIMEOUT_SECONDS,
        "join": True,  # without it, msrun exits 0 at once
    }
    worker = [*EXEC_IN_DIRECTORY, str(Path.cwd()), *job.module("launcher.cluster.supervisor"), str(job.folder)]
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    variables = {"PATH": path, "MINDLAUNCH_NODE": rank, "MS_LOCAL_WORKER": str(job.workers_per_node)}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))
    try:
        status = subprocess.Popen(
            [sys.executable, "-P", "-c", MSRUN, *(f"--{name}={value}" for name, value in options.items()), *worker],
            env=os.environ | variables,
            cwd=job.folder,
            process_group=0,  # a signal to our group must not kill msrun before we have found its children
        ).wait()
    finally:
        _stop_descendants()
    if status and not job.should_stop():
        # The other nodes would wait for this one for ever.
        job.mark_failed(Failure("launch", f"failed on node {rank}: msrun exited with status {status}"))
    return 1 if status else 0


def _stop_descendants() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    everyone = psutil.Process().children(recursive=True)
    # The workers hear of it from their supervisors, which are the children of msrun.
    launchers = psutil.Process().children()
    with suppress(psutil.NoSuchProcess):
        launchers += [child for msrun in launchers for child in msrun.children()]
    for process in launchers:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    for process in psutil.wait_procs(everyone, GRACE_SECONDS + 5)[1]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


if __name__ == "__main__":
    try:
        sys.exit(run_node(Submission.read(Path(sys.argv[1])), *sys.argv[2:]))
    except (InputError, OSError) as problem:
        sys.exit(f"error: {problem}")
