"""`mindlaunch export mindformers`: a folder with all that MindFormers' own run_mindformer.py needs for a job."""

import logging
import shlex
from pathlib import Path

from launcher.backends.ascend.families import Settings
from launcher.backends.ascend.inference_plan import InferencePlan
from launcher.backends.ascend.rows import write_rows
from launcher.backends.ascend.runtime import write_settings
from launcher.backends.ascend.settings import overlay
from launcher.backends.ascend.staging import model_keys, write_model
from launcher.backends.ascend.train import trainer_settings
from launcher.backends.ascend.training_plan import TrainingPlan
from launcher.checkpoint.folder import model_folder
from launcher.config import Config
from launcher.data.plan import data_loader
from launcher.errors import InputError, raise_together
from launcher.files import new_folder, real_output, user_path
from launcher.llm.settings import Settings as DecodingSettings
from launcher.tokenizer import build_tokenizer
from launcher.tokenizer.tools.export import write_tokenizer
from launcher.vocab.special import stop_ids

log = logging.getLogger(__name__)

YAML = "mindformers.yaml"
THEIR_DECODING = {"max_new_tokens": 512, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
OUR_DECODING = ("min_p", "presence_penalty", "stop_strings", "logprobs", "ignore_eos")


def export_mindformers(config: Config, output: Path) -> None:
    """The YAML names its files by absolute paths, since run_mindformer.py runs from MindFormers' own folder."""
    if config.run_mode not in ("predict", "finetune", "train"):
        fix = "add --run_mode predict, finetune or train"
        raise InputError(f"MindFormers has no {config.run_mode} mode", config.where("run_mode"), fix)
    output = real_output(user_path(output))
    cards = config.cluster.nodes * config.cluster.workers_per_node
    with new_folder(output) as draft:
        settings = (_inference if config.mode.reads_prompts else _training)(config, cards, output, draft)
        settings["output_dir"] = str(real_output(Path(config.output_dir)))
        write_settings(settings, draft / YAML)
    launch = f"msrun, {cards} workers in all, and " if settings["use_parallel"] else ""
    log.info("run it with %spython run_mindformer.py --config %s", launch, shlex.quote(str(output / YAML)))
    if config.mode.reads_prompts:
        log.info("give it prompts with --predict_data; it applies no chat template and no system prompt to them")


def _training(config: Config, cards: int, output: Path, draft: Path) -> Settings:
    plan = TrainingPlan.make(config, cards)
    write_model(config, plan.model, draft / "model")
    if data_loader(config).is_ours:
        write_rows(config, draft / "rows")
    model = model_keys(config, output / "model", draft / "model")
    return trainer_settings(config, plan, model, output / "rows", draft / "rows")


def _inference(config: Config, cards: int, output: Path, draft: Path) -> Settings:
    plan, folder, tokenizer = InferencePlan.make(config, cards), model_folder(config), build_tokenizer(config)
    decoding = DecodingSettings.of_job(config, folder)
    lacking = [key for key in OUR_DECODING if decoding.given.get(key)]
    if decoding.samples > 1:
        lacking.append("num_return_sequences")
    fix = "remove it, or use `mindlaunch run`"
    raise_together([InputError("run_mindformer.py cannot do this", f"generation_config.{key}", fix) for key in lacking])

    write_model(config, plan.model, draft / "model")
    write_tokenizer(tokenizer, folder, draft / "model")
    generation = {key: decoding.given.get(key, default) for key, default in THEIR_DECODING.items()} | {
        "do_sample": not decoding.is_greedy,
        "eos_token_id": sorted(stop_ids(folder, tokenizer).union(decoding.own_stop_ids)),
        "pad_token_id": tokenizer.pad_token_id,
    }
    if "max_length" in decoding.given and "max_new_tokens" not in decoding.given:
        generation |= {"max_length": decoding.given["max_length"], "max_new_tokens": None}
    return overlay(
        plan.settings,
        model_keys(config, output / "model", draft / "model"),
        {"model": {"model_config": generation}} if config.use_legacy else {"generation_config": generation},
        {"trust_remote_code": config.trust_remote_code, "processor": config.to_dict().get("processor")},
    )
