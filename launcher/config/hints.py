"""What to tell someone who wrote a key that we do not have."""

from difflib import get_close_matches

from launcher.config import mindformers
from launcher.config.document import Key, dotted
from launcher.config.keys import fields, is_section, sections, types_at
from launcher.config.sections.base import Section
from launcher.config.sections.generation import GenerationConfig

# Each of our keys, and what vLLM, transformers, PEFT, OpenAI or Ollama call it.
_OTHER_NAMES = {
    "pretrained_model_dir": "model_name_or_path pretrained_model_name_or_path model_path model_dir model_id model_name",
    "predict_data": "prompt prompts messages input input_file",
    "save_file": "output output_file",
    "system_prompt": "system",
    "adapter_dir": "adapter adapter_path adapter_name_or_path lora_path",
    "chat_template_kwargs.enable_thinking": "enable_thinking",
    "context.device_target": "device cpu.device",
    "model.model_config.compute_dtype": "dtype torch_dtype cpu.dtype",
    "model.model_config.seq_length": "max_model_len max_seq_len max_seq_length cutoff_len num_ctx cpu.max_model_len",
    "serve.model_name": "served_model_name",
    "parallel_config.model_parallel": "tensor_parallel_size tp",
    "parallel_config.pipeline_stage": "pipeline_parallel_size",
    "parallel_config.data_parallel": "data_parallel_size",
    "cpu.max_batch_size": "max_num_seqs",
    "cpu.max_step_tokens": "max_num_batched_tokens",
    "cpu.prefix_caching": "enable_prefix_caching",
    "cpu.threads": "num_threads num_thread",
    "cpu.draft": "assistant_model speculative_model draft_model",
    "generation_config": "sampling_params generation_kwargs",
    "generation_config.max_new_tokens": "max_tokens max_completion_tokens max_output_tokens num_predict",
    "generation_config.min_new_tokens": "min_tokens",
    "generation_config.num_return_sequences": "n",
    "generation_config.stop_strings": "stop stop_sequences",
    "generation_config.eos_token_id": "stop_token_ids",
    "generation_config.repetition_penalty": "repeat_penalty",
    "generation_config.json_schema": "guided_json schema",
    "generation_config.regex": "guided_regex",
    "generation_config.choices": "guided_choice choice",
    "lora.rank": "r lora_r lora_rank",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.target_modules": "lora_target",
    "runner_config.epochs": "num_train_epochs",
    "runner_config.batch_size": "per_device_train_batch_size",
    "runner_config.stop_step": "max_steps",
    "lr_schedule.learning_rate": "learning_rate lr",
}
OUR_NAME = {other: ours for ours, others in _OTHER_NAMES.items() for other in others.split()}
CONSTRAINTS = "give the schema itself in generation_config.json_schema, or use generation_config.regex or choices"
ADVICE = {
    **dict.fromkeys(("response_format", "structured_outputs", "guided_decoding"), CONSTRAINTS),
    **dict.fromkeys(("load_in_4bit", "load_in_8bit", "quantization_bit"), "on a CPU, set cpu.quantization"),
    "bf16": "set model.model_config.compute_dtype to bfloat16",
    "fp16": "set model.model_config.compute_dtype to float16",
    "gpu_memory_utilization": "set cpu.kv_cache_gb or, on Ascend, context.max_device_memory",
    "template": "remove it, since the model's own chat template is used; to build prompts from columns, "
    "set prompt_template",
    "base_config": "only the top of a file can name a base: give --config again to add a file",
}
SOURCE_ADVICE = {
    **dict.fromkeys(("weight", "ratio", "probability", "sampling_ratio"), "use repeat: how often its rows are taken"),
    **dict.fromkeys(("format", "formatting"), "remove it, since the format of the rows is recognised"),
}
"""For an item of `data_loader.sources`."""


def fix_for_unknown(root: type[Section], key: Key) -> str:
    """Another program's name for one of our keys, a key at the wrong level, or a misspelling."""
    name, section = str(key[-1])[:100].lower().replace("-", "_"), key[:-1]
    if name in ADVICE:
        return ADVICE[name]
    if section[-2:-1] == ("sources",) and name in SOURCE_ADVICE:
        return SOURCE_ADVICE[name]
    if issubclass(root, GenerationConfig):  # keyword arguments, which have no section above them
        keyword = OUR_NAME.get(name, "").removeprefix("generation_config.")
        if keyword in fields(root):
            return f"here it is called {keyword}"
    beside = {known for kind in filter(is_section, types_at(root, section)) for known in fields(kind)}
    if "context" in fields(root):  # a whole config
        beside |= mindformers.KEYS.get(dotted(section), set()) | ({"base_config"} if not section else set())
        if ours := _our_name(section, name):
            return f"here it is called {ours}"
    if name in beside:
        return f"did you mean {name}?" if name != key[-1] else "move it to an item of the type that takes it"
    # Only keys below this section count. So do the items of its own lists, but not of those further down.
    prefix = f"{dotted(section)}." if section else ""
    near = [(above, kind) for above, kind in sections(root) if 0 not in above or above[:-2] == section]
    every = dict.fromkeys(dotted((*above, known)) for above, kind in near for known in fields(kind))
    below = [each for each in every if each.startswith(prefix)]
    if homes := [each for each in below if f".{each}".endswith(f".{name}")]:
        return f"it belongs at {' or '.join(homes[:3])}, where each dot is a level of indentation"
    if len(section) == 1 and name in fields(root) and not any(map(is_section, types_at(root, (name,)))):
        return f"it belongs at the top level, as {name}"
    inner = {each.rpartition(".")[2]: each for each in below}
    if nearest := get_close_matches(name, inner.keys() - beside, n=1, cutoff=0.9):
        return f"did you mean {inner[nearest[0]]}?"
    if nearest := get_close_matches(name, sorted(beside), n=1, cutoff=0.75):
        return f"did you mean {nearest[0]}?"
    return "remove it; docs/config-reference.md lists the keys"


def _our_name(section: Key, name: str) -> str | None:
    if ours := OUR_NAME.get(dotted((*section, name))):
        return ours
    ours = OUR_NAME.get(name, "")
    in_section = ours.startswith(f"{dotted(section)}.")
    return ours if in_section or (name == "enable_thinking" and section == ("generation_config",)) else None
