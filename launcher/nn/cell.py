"""The base of our Cells, and the ways to transform a network of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore import Parameter, Tensor, nn
from mindspore.ops.composite import base as autodiff


class Cell(nn.Cell):
    """MindSpore's mode belongs to the whole process, and so to the caller. An eager Cell works in either mode."""

    eager = False
    """Whether it runs operator by operator even in graph mode, as it must if it or a child works on NumPy arrays."""
    weight_names: tuple[str, ...] = ()
    """The attributes that `load_weights` sets to Parameters, if the checkpoint has them."""

    def __init__(self) -> None:
        super().__init__(auto_prefix=False)

    def read_weight(self, name: str, weights: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """The values of one of `weight_names`, given its full name."""
        return weights.get(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_construct(*args, **kwargs) if self.eager else super().__call__(*args, **kwargs)


def make_eager(network: nn.Cell) -> None:
    for _, cell in network.cells_and_names():
        cell.eager = True


def eager_value_and_grad(cell: Cell, argument: object, weights: Sequence[Parameter]) -> tuple[Tensor, Any]:
    """An eager Cell's result, and its gradient with respect to the weights."""

    def function() -> Tensor:
        return cell(argument)

    if mindspore.get_context("mode") == mindspore.PYNATIVE_MODE:
        return mindspore.value_and_grad(function, None, weights)()
    # In graph mode, value_and_grad would compile the Cell. These are the steps that it takes in PyNative mode.
    _, value = autodiff._pynative_forward_run(function, False)
    operation = autodiff._Grad(get_by_list=True, get_value=True)
    return value, autodiff._pynative_func_grad_backward(function, operation, weights, None, False)


def swap_cells(network: nn.Cell, replacement: Callable[[str, Any], nn.Cell | None], prefix: str = "") -> None:
    """Replace each Cell for which `replacement(its dotted name, the Cell)` returns another."""
    for name, child in network.name_cells().items():
        if (new := replacement(prefix + name, child)) is None:
            swap_cells(child, replacement, f"{prefix}{name}.")
        else:
            network.insert_child_to_cell(name, new)


def tensor(values: np.ndarray) -> Tensor:
    """As float32. It shares the memory of an array that is so already."""
    return Tensor.from_numpy(np.require(values, np.float32, ["C", "W"]))
