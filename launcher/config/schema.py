"""The keys of a job's YAML file."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from launcher.config.section import Section


class GenerationConfig(Section):
    """How answers are decoded. A key left out comes from the model's generation_config.json."""

    max_new_tokens: PositiveInt | None = None
    do_sample: bool | None = None
    temperature: NonNegativeFloat | None = None
    top_k: NonNegativeInt | None = None
    top_p: float | None = Field(None, gt=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: PositiveFloat | None = None
    presence_penalty: float | None = None
    stop_strings: tuple[str, ...] | None = None
    eos_token_id: tuple[int, ...] | None = None
    num_return_sequences: PositiveInt | None = None
    logprobs: bool | None = None
    ignore_eos: bool | None = None


class CpuConfig(Section):
    """The CPU engine."""

    kernels: Literal["numba", "mindspore"] = "numba"
    """What does the arithmetic: our Numba kernels, or stock MindSpore operators in float32."""
    quantization: Literal["none", "int8"] = "none"
    """int8 quantizes the matrices as they load. It needs the numba kernels."""
    threads: PositiveInt | None = None
    """Left out, every physical core that the process may use."""
    kv_cache_gb: PositiveFloat | None = None
    """The most memory that the KV cache may take. Left out, 4 GB or one full context, within the free memory."""
    max_batch_size: PositiveInt = 64
    """The most requests that run at once."""
    max_step_tokens: PositiveInt = 512
    """The most tokens in one pass through the model. Longer prompts are read in chunks."""
    prefix_caching: bool = True
    """Reuse the KV cache of prompts that start alike."""
    speculation: bool = True
    """Guess tokens from the text so far, and check several in one pass."""


class ContextConfig(Section):
    device_target: Literal["auto", "Ascend", "CPU"] = "auto"
    device_id: NonNegativeInt | None = None


class ModelSettings(Section):
    compute_dtype: Literal["bfloat16", "float16", "float32"] | None = None
    seq_length: PositiveInt | None = None


class ModelConfig(Section):
    settings: ModelSettings = Field(default_factory=ModelSettings, alias="model_config")


class Config(Section):
    """One job."""

    run_mode: Literal["predict", "chat", "preprocess", "finetune", "train"] = "predict"
    use_legacy: bool = False
    pretrained_model_dir: str = ""
    load_checkpoint: str = ""
    trust_remote_code: bool = False
    padding_side: Literal["left", "right"] = "left"
    use_fast: bool = True
    seed: int = 0
    output_dir: str = "./output"
    overwrite: bool = False
    context: ContextConfig = Field(default_factory=ContextConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    cpu: CpuConfig = Field(default_factory=CpuConfig)
    adapter_dir: str | None = None

    predict_data: str | tuple[Any, ...] | None = None
    save_file: str | None = None
    save_token_ids: bool = False
    apply_chat_template: Literal["auto"] | bool = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    chat_template_date: str | None = None
    allowed_special_tokens: tuple[str, ...] = ()
    system_prompt: str | None = None
    generation_config: GenerationConfig = Field(default_factory=GenerationConfig)
