"""Quick checks of training data before a job is queued. They read only its first rows, and download nothing."""

from dataclasses import replace

from launcher.config import Config
from launcher.config.sections.handlers import ShuffleHandler
from launcher.data.handlers import sample_builder
from launcher.data.pipeline import ROWS_TRIED, chosen_chunks
from launcher.data.plan import Plan, data_loader, eval_loader
from launcher.data.prepared import prepared_batches
from launcher.data.source import local_files
from launcher.errors import InputError


def find_problems(config: Config) -> list[InputError]:
    """The files must be there, and the first rows of each source must go through the handlers."""
    problems = []
    is_preprocessing = not config.mode.runs_model
    needs_training_data = config.mode.trains or is_preprocessing or not config.eval_dataset
    for evaluation in (False, True) if needs_training_data else (True,):
        try:
            loader = eval_loader(config) if evaluation else data_loader(config)
            preprocessing = is_preprocessing and not evaluation
            if loader and (loader.is_ours or preprocessing):
                _try_first_rows(Plan.of(config, preprocessing=preprocessing, evaluation=evaluation))
        except InputError as problem:
            problems.append(problem)
    return problems


def first_token_ids(plan: Plan) -> set[int]:
    """The ids in the first rows of each source, if those are in local files. The plan has a tokenizing handler."""
    build, data = sample_builder(plan), local_files(plan.loader, plan.key)
    chunks = chosen_chunks(plan.first_rows(ROWS_TRIED), data) if data else ()
    return {token for chunk in chunks for token in build(chunk).samples.ids.tolist()}


def _try_first_rows(plan: Plan) -> None:
    data = local_files(plan.loader, plan.key)
    for source in data.sources if data else ():
        if not any(chunk.count() for chunk in source.chunks()):
            raise InputError("the data has no rows", source.paths[0], "check the files")
    if plan.loader.tokenizing:
        first_token_ids(plan)
    elif data:
        in_order = tuple(step for step in plan.on_records if not isinstance(step, ShuffleHandler))
        next(prepared_batches(replace(plan, on_records=in_order), data))
