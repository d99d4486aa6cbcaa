"""What can be known to be wrong with training data before a job is queued, without going through it."""

from dataclasses import replace

from launcher.config import Config
from launcher.config.sections.handlers import ShuffleHandler
from launcher.data.handlers import sample_maker
from launcher.data.pipeline import chosen_chunks
from launcher.data.plan import Plan, data_loader
from launcher.data.prepared import prepared_batches
from launcher.data.source import local_files
from launcher.errors import InputError

ROWS_TRIED = 64


def find_problems(config: Config) -> list[InputError]:
    """The files must be there, and their first rows must go through the handlers. Nothing is downloaded for it."""
    try:
        is_preprocessing = not config.mode.runs_model
        if is_preprocessing or data_loader(config).is_ours:
            _try_first_rows(Plan.of(config, preprocessing=is_preprocessing))
    except InputError as problem:
        return [problem]
    return []


def _try_first_rows(plan: Plan) -> None:
    files = local_files(plan.loader)
    if files and not any(chunk.count() for chunk in files.chunks()):
        raise InputError("the data has no rows", files.paths[0], "check the files")
    if plan.loader.tokenizing:
        plan = plan.first_rows(ROWS_TRIED)
        make = sample_maker(plan)
        make(next(chosen_chunks(plan, files), ()) if files else ())
    elif files:
        in_order = tuple(step for step in plan.on_records if not isinstance(step, ShuffleHandler))
        next(prepared_batches(replace(plan, on_records=in_order), files))
