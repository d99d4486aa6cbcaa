"""Everything that can be found wrong with a job short of loading its weights."""

from launcher.checkpoint.folder import model_folder
from launcher.config import Config
from launcher.errors import InputError


def find_problems(config: Config) -> list[InputError]:
    """Every problem with the job. It needs no card, and imports neither MindSpore nor MindFormers."""
    try:
        model_folder(config)
    except InputError as problem:
        return [problem]
    return []
