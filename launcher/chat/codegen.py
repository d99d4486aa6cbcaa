"""Makes Jinja's sandbox fast on what chat templates do most: reading messages, namespaces and `loop`.

The sandbox checks every attribute and call at run time, which is most of a rendering's cost. For a few exact types the
outcome of those checks is known when the template is compiled, so the generated code tests the type and goes straight
to the value. Any other type takes the sandbox's own path, so the text is the same either way.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jinja2
from jinja2 import compiler, nodes, utils
from jinja2.runtime import Context

LOOP_ATTRIBUTES = frozenset({"index", "index0", "first", "last", "length", "previtem", "nextitem"})
SAFE_METHODS = {
    **dict.fromkeys(["startswith", "endswith", "strip", "lstrip", "rstrip", "split", "rsplit"], "str"),
    **dict.fromkeys(["get", "items", "keys", "values"], "dict"),
}
"""Methods that change nothing and return no more than they are given, each with the type that has it."""


class CodeGenerator(compiler.CodeGenerator):
    def visit_Getattr(self, node: nodes.Getattr, frame: compiler.Frame) -> None:
        name = node.attr
        if name.startswith("_") or hasattr(dict, name):
            super().visit_Getattr(node, frame)
            return
        if name in LOOP_ATTRIBUTES and isinstance(node.node, nodes.Name) and node.node.name == "loop":
            kind, value = "LoopContext", f"obj.{name}"
        else:
            kind, value = "dict", f"(obj[{name!r}] if {name!r} in obj else missing_key({name!r}))"
        in_namespace = f"obj.values[{name!r}] if type(obj) is Namespace and {name!r} in obj.values"
        self.write(f"({value} if type(obj := ")
        self.visit(node.node, frame)
        self.write(f") is {kind} else {in_namespace} else environment.getattr(obj, {name!r}))")

    def visit_Call(self, node: nodes.Call, frame: compiler.Frame, forward_caller: bool = False) -> None:
        method = node.node
        if forward_caller or not is_safe_method(method) or node.kwargs or node.dyn_args or node.dyn_kwargs:
            super().visit_Call(node, frame, forward_caller=forward_caller)
            return
        assert isinstance(method, nodes.Getattr)
        self.write(f"(obj.{method.attr} if type(obj := ")
        self.visit(method.node, frame)
        self.write(f") is {SAFE_METHODS[method.attr]} else sandboxed_method(context, obj, {method.attr!r}))(")
        for argument in node.args:
            self.visit(argument, frame)
            self.write(", ")
        self.write(")")


def is_safe_method(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Getattr) and node.attr in SAFE_METHODS


class Namespace(utils.Namespace):
    """Jinja's `namespace()`, with its values in a plain dict that generated code can read."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.values = dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in self.values:
            raise AttributeError(name)
        return self.values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.values[name] = value

    def __repr__(self) -> str:
        return "<Namespace>"  # printing nested ones could take exponential time


@lru_cache(maxsize=1024)
def _missing_key(name: str) -> jinja2.Undefined:
    return jinja2.Undefined(obj={}, name=name)


def _sandboxed_method(context: Context, obj: Any, name: str) -> Callable[..., Any]:
    environment: Any = context.environment
    return partial(environment.call, context, environment.getattr(obj, name))


RUNTIME = {"Namespace": Namespace, "missing_key": _missing_key, "sandboxed_method": _sandboxed_method}
"""The globals that generated code needs."""
