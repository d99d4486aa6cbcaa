"""The `cpu` section."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from launcher.config.sections.base import PathText, Section


class CpuConfig(Section):
    """The CPU engine."""

    kernels: Literal["numba", "mindspore"] = "numba"
    """`numba` runs our fast kernels. `mindspore` runs MindSpore's own operators in float32, as a reference."""
    quantization: Literal["none", "int8", "int4"] = "none"
    """int8 or int4 quantizes the matrices as they load. It needs the numba kernels."""
    weight_cache_gb: float = Field(20, ge=0, le=100_000)
    """Maximum size in GB of the quantized weights kept on disk for a quick start. 0 keeps none and reads none."""
    threads: int | None = Field(None, gt=0, le=4096)
    """Number of threads. Default: every physical core that the process may use."""
    kv_cache_dtype: Literal["auto", "bfloat16", "int8"] = "auto"
    """Data type of the KV cache. `auto` is int8 with quantized weights, and otherwise the compute type."""
    kv_cache_gb: float | None = Field(None, gt=0, le=100_000)
    """Maximum size of the KV cache in GB. Default: 4, or one full context if larger, within the free memory."""
    max_batch_size: PositiveInt = 64
    """Maximum number of requests that run at once."""
    max_step_tokens: PositiveInt = 512
    """Maximum number of tokens in one forward pass. Longer prompts are prefilled in chunks."""
    prefix_caching: bool = True
    """Reuse the KV cache of prompts with a common prefix."""
    speculation: bool = True
    """N-gram speculative decoding: propose tokens from the text so far, and verify several in one pass."""
    draft: PathText | None = None
    """A draft model for speculative decoding: `int4` for the model's own int4 copy, or a smaller model's folder or
    hub id. It changes no token."""

    @field_validator("draft")
    @classmethod
    def _draft_is_int4_or_a_model(cls, name: str | None) -> str | None:
        word = (name or "none").lower()
        if word == "int8":
            raise ValueError("expected int4, or a smaller model's folder or hub id")
        return {"none": None, "int4": "int4"}.get(word, name)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.quantization != "none" and self.kernels != "numba":
            raise ValueError(f"quantization: {self.quantization} needs kernels: numba")
        if self.kv_cache_dtype != "auto" and self.kernels != "numba":
            raise ValueError(f"kv_cache_dtype: {self.kv_cache_dtype} needs kernels: numba")
        if self.draft and self.kernels != "numba":
            raise ValueError("draft needs kernels: numba")
        if self.draft == self.quantization:
            raise ValueError("draft: int4 would be the model itself, which has quantization: int4")
        return self
