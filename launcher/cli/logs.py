"""`mindlaunch logs`."""

import logging
import sys
from argparse import ArgumentParser, Namespace

from launcher.cli.status import add_output_dir
from launcher.cluster.control import find_submission, watch
from launcher.cluster.logs import LogReader
from launcher.cluster.submission import Submission
from launcher.errors import InputError

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_output_dir(parser)
    parser.add_argument("--worker", help="one worker's number; or `launch`, for the output of what starts them")
    parser.add_argument("--tail", type=int, metavar="LINES", help="only the last lines of each log")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until the job ends")
    parser.set_defaults(handler=run)


def run(args: Namespace) -> None:
    if (args.tail or 0) < 0:
        raise InputError("cannot be negative", "--tail")
    job = find_submission(args.output_dir)
    readers = [LogReader(job.log(process), args.tail) for process in _processes(job, args.worker)]
    last = None
    for _ in watch(job) if args.follow else [None]:
        for reader in readers:
            for text in reader.read():
                if len(readers) > 1 and reader is not last:
                    print(("\n" if last else "") + f"==> {reader.path.stem} <==")
                last = reader
                sys.stdout.write(text)
        sys.stdout.flush()
    if last is None and args.worker is None:  # no worker has started, and this log may say why
        sys.stdout.writelines(LogReader(job.log("launch"), args.tail).read())
    if last is None:
        log.info("no output from the workers so far: `mindlaunch status` tells the job's state")


def _processes(job: Submission, worker: str | None) -> list[str]:
    workers = [f"worker-{rank}" for rank in range(job.workers)]
    if worker is None:
        return workers
    if worker in ("launch", "scheduler"):
        return [worker]
    if f"worker-{worker}" not in workers:
        raise InputError(f"the job has no worker {worker}", "--worker", f"give 0 to {job.workers - 1}, or launch")
    return [f"worker-{worker}"]
