"""`mindlaunch cancel`."""

import logging
from argparse import ArgumentParser, Namespace

from launcher.cli.status import add_output_dir
from launcher.cluster.control import cancel, find_submission, status
from launcher.errors import JobError

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_output_dir(parser)
    parser.set_defaults(handler=run)


def run(args: Namespace) -> None:
    job = find_submission(args.output_dir)
    if not (current := status(job)).is_active:
        log.info("nothing to cancel: the job has already ended (%s)", current.state)
        return
    if (current := cancel(job)).is_active:
        raise JobError(f"{job.scheduler} job {job.id} was told to stop, but has not yet: see `mindlaunch status`")
    log.info("%s. Finished work is kept, and submitting the job again resumes it", current.state)
