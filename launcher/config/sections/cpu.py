"""The `cpu` section."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from launcher.config.sections.base import Section


class CpuConfig(Section):
    """The CPU engine."""

    kernels: Literal["numba", "mindspore"] = "numba"
    """`numba` runs our fast kernels. `mindspore` runs MindSpore's own operators in float32, as a reference."""
    quantization: Literal["none", "int8"] = "none"
    """int8 quantizes the matrices as they load. It needs the numba kernels."""
    threads: int | None = Field(None, gt=0, le=4096)
    """Number of threads. Default: every physical core that the process may use."""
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

    @model_validator(mode="after")
    def _int8_needs_numba(self) -> Self:
        if self.quantization == "int8" and self.kernels != "numba":
            raise ValueError("quantization: int8 needs kernels: numba")
        return self
