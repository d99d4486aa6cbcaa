"""What the registry knows about a family of models."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from launcher.models.keys import Keys
from launcher.models.layers import LayerSpec

Target = Literal["CPU", "Ascend", "GGUF"]


@dataclass(frozen=True)
class Family:
    """A family runs on Ascend, or exports to GGUF, only if it says as what."""

    model_type: str
    architecture: str
    layer: Callable[[Any, int], LayerSpec]
    """Describes the layer with this index, given an instance of `keys`."""
    keys: type[Keys] = Keys
    defaults: dict[str, Any] = field(default_factory=dict)
    """What transformers assumes for keys that config.json leaves out."""
    activations: tuple[str, ...] = ("silu", "swish")
    """The values of `hidden_act` that its MLP computes."""
    partial_rope: bool = False
    """Whether it follows `partial_rotary_factor`."""
    cpu: bool = True
    mindformers: str | None = None
    """The model_type of the MindFormers network that computes this family."""
    gguf: str | None = None
    """The architecture's name in llama.cpp."""

    def supports(self, target: Target) -> bool:
        return bool({"CPU": self.cpu, "Ascend": self.mindformers, "GGUF": self.gguf}[target])
