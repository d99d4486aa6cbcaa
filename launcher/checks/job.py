"""Everything that can be found wrong with a job short of loading its weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from math import prod
from pathlib import Path

from launcher.backends import device_of
from launcher.backends.ascend import host
from launcher.backends.ascend.inference_plan import InferencePlan
from launcher.backends.ascend.memory import estimate_memory
from launcher.backends.ascend.model import Model
from launcher.backends.ascend.staging import own_checkpoint, read_adapter
from launcher.backends.ascend.training_plan import TrainingPlan
from launcher.backends.cpu.plan import Plan as CpuPlan
from launcher.backends.cpu.training import plan as cpu_training
from launcher.checkpoint.adapter import Adapter
from launcher.checkpoint.folder import find_folder, model_folder
from launcher.checkpoint.job_model import open_model, read_spec
from launcher.checkpoint.weights import Weights
from launcher.config import Config
from launcher.data import handover
from launcher.data.plan import data_loader
from launcher.data.source import local_files
from launcher.errors import InputError, raise_together
from launcher.models.spec import ModelSpec
from launcher.modes.batch.inputs import Prompts
from launcher.workers import Worker

PACKAGES = ("mindspore", "mindformers", "transformers")


@dataclass(frozen=True)
class Finding:
    subject: str
    result: str | InputError
    """What was found, or what is wrong."""


def examine(config: Config, *, download: bool = False) -> Iterator[Finding]:
    """The same findings come with a card and without. A fault that several checks meet is given once.

    It imports neither MindSpore nor MindFormers, and fetches a hub model's weights only with `download`.
    """
    device, seen = device_of(config), set()
    checks: dict[str, Callable[[Config], str]] = {"packages": _packages}
    if device == "CPU":
        checks |= {"model": _cpu_model, "weights": _cpu_weights, "memory": _cpu_memory}
    elif device == "Ascend":
        checks |= {"model": _ascend_model, "weights": _ascend_weights, "cards": _cards, "memory": _ascend_memory}
    if not download and lacks_hub_weights(config):
        checks["weights"] = _undownloaded_weights
        if device == "CPU":
            del checks["memory"]
    if config.mode.generates:
        checks["tokenizer"] = _tokenizer
    if not config.mode.is_interactive:
        checks["rows"] = _prompts if config.mode.reads_prompts else _training_rows
    for subject, check in checks.items():
        try:
            yield Finding(subject, check(config))
        except InputError as problem:
            if str(problem) not in seen:
                seen.add(str(problem))
                yield Finding(subject, problem)


def lacks_hub_weights(config: Config) -> bool:
    """Whether the job needs weights that have yet to be downloaded."""
    name = config.load_checkpoint or config.pretrained_model_dir
    if not config.mode.runs_model or Path(name).exists():
        return False
    folder = None
    try:
        Weights(folder := find_folder(name))
    except InputError:
        return folder is not None  # a name that leads nowhere is for the checks to report
    return False


def _packages(config: Config) -> str:
    # Workers that run under another interpreter or in a container have packages of their own.
    is_here = config.cluster.scheduler != "kubernetes" and not config.cluster.python
    if device_of(config) == "Ascend" and is_here and (problem := host.package_problem()):
        raise problem
    found = []
    for name in PACKAGES:
        try:
            found.append(f"{name} {version(name)}")
        except PackageNotFoundError:
            found.append(f"no {name}")
    return ", ".join(found)


def _undownloaded_weights(config: Config) -> str:
    if config.adapter_dir:
        Adapter.read(Path(config.adapter_dir), ModelSpec.read(model_folder(config)))
    return "not checked: `run` or `submit` will download them"


def _cpu_model(config: Config) -> str:
    spec = read_spec(config)
    if config.mode.trains:
        raise_together(cpu_training.find_problems(config))
    return _summary(spec.family, spec.tensor_shapes(), spec.context_length)


def _cpu_weights(config: Config) -> str:
    spec, weights = open_model(config)
    if config.adapter_dir:
        Adapter.read(Path(config.adapter_dir), spec)
    return f"{len(weights)} tensors fit config.json"


def _cpu_memory(config: Config) -> str:
    spec, weights = open_model(config)
    if config.cluster.scheduler != "local":
        return "not checked: the job runs on other machines"
    if config.mode.trains:
        raise_together(cpu_training.find_problems(config))
        adapter = cpu_training.starting_adapter(config, spec)
        return f"the weights fit in {cpu_training.TrainingPlan.make(config, spec, weights, adapter, longest=1).storage}"
    plan = CpuPlan.make(config, spec, weights)
    return f"the weights fit in {plan.storage}, with room for a context of {plan.limits.context_length:,}"


def _ascend_model(config: Config) -> str:
    model = Model.read(config)
    if not model.shapes:
        return f"{model.family}, as model.model_config describes it"
    return _summary(model.family, model.shapes, model.context_length)


def _ascend_weights(config: Config) -> str:
    model = Model.read(config)
    weights = model.open_weights(config)
    read_adapter(config, model)
    if weights:
        return f"{len(weights)} tensors fit config.json"
    own = own_checkpoint(config)
    return f"not checked: only MindFormers reads {own}" if own else "none, so training starts from random numbers"


def _cards(config: Config) -> str:
    each = _ascend_plan(config).degrees.cards_per_replica
    return f"{_card_count(config) // each} x {each} (replicas x cards for each)"


def _ascend_memory(config: Config) -> str:
    estimate = estimate_memory(_ascend_plan(config))
    if estimate is None:
        return "not estimated: only MindFormers knows this model's tensors"
    estimate.check()
    return f"each card needs {estimate}"


def _ascend_plan(config: Config) -> InferencePlan | TrainingPlan:
    plan = InferencePlan if config.mode.generates else TrainingPlan
    return plan.make(config, _card_count(config))


def _card_count(config: Config) -> int:
    return max(config.cluster.nodes * config.cluster.workers_per_node, Worker.from_environment().count)


def _tokenizer(config: Config) -> str:
    from launcher.chat.format import ChatFormat
    from launcher.llm.inputs import vocabulary_size
    from launcher.llm.settings import Settings
    from launcher.tokenizer import build_tokenizer
    from launcher.vocab.special import stop_ids

    folder, tokenizer = model_folder(config), build_tokenizer(config)
    stops = stop_ids(folder, tokenizer)
    chat = ChatFormat(tokenizer, config, stops)
    chat.prompt_ids("Hello")
    vocabulary_size(chat.encoder, folder)
    Settings.of_job(config, folder)
    return f"{len(tokenizer):,} tokens, and answers stop at {', '.join(map(str, sorted(stops)))}"


def _prompts(config: Config) -> str:
    count = Prompts(config).count()
    return f"{count:,} prompt{'s' * (count > 1)}"


def _training_rows(config: Config) -> str:
    raise_together(handover.find_problems(config))
    if not (loader := data_loader(config)).is_ours:
        return f"not checked: only MindFormers reads those of {loader.type}"
    if not local_files(loader):
        return "not read, as they are not in local files; the handlers and their tokenizer load"
    return "the first go through the tokenizer and the handlers"


def _summary(family: str, shapes: dict[str, tuple[int, ...]], context_length: int) -> str:
    parameters = sum(map(prod, shapes.values()))
    return f"{family}, {parameters / 1e6:,.1f} million parameters, a context of {context_length:,}"
