"""The `cpu` section."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from launcher.config.sections.base import Section


class CpuConfig(Section):
    """The CPU engine."""

    kernels: Literal["numba", "mindspore"] = "numba"
    """What does the arithmetic: our Numba kernels, or stock MindSpore operators in float32."""
    quantization: Literal["none", "int8"] = "none"
    """int8 quantizes the matrices as they load. It needs the numba kernels."""
    threads: int | None = Field(None, gt=0, le=4096)
    """Left out, every physical core that the process may use."""
    kv_cache_gb: float | None = Field(None, gt=0, le=100_000)
    """The most memory that the KV cache may take. Left out, 4 GB or one full context, within the free memory."""
    max_batch_size: PositiveInt = 64
    """The most requests that run at once."""
    max_step_tokens: PositiveInt = 512
    """The most tokens in one pass through the model. Longer prompts are read in chunks."""
    prefix_caching: bool = True
    """Reuse the KV cache of prompts that start alike."""
    speculation: bool = True
    """Guess tokens from the text so far, and check several in one pass."""

    @model_validator(mode="after")
    def _int8_needs_numba(self) -> Self:
        if self.quantization == "int8" and self.kernels != "numba":
            raise ValueError("quantization: int8 needs kernels: numba")
        return self
