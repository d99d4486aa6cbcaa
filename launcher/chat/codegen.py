"""Makes Jinja's sandbox fast on what chat templates do most: reading messages, namespaces and `loop`.

The sandbox checks every attribute and call at run time, which is most of a rendering's cost. For a few exact types the
outcome of those checks is known when the template is compiled, so the generated code tests the type and goes straight
to the value. Any other type takes the sandbox's own path, so the text is the same either way.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import jinja2
from jinja2 import compiler, nodes, utils
from jinja2.runtime import Context, LoopContext

LOOP_ATTRIBUTES = {
    **{name: f"obj.{name}" for name in ("index", "index0", "length", "previtem", "nextitem")},
    "first": "obj.index0 == 0",
    "last": "obj.index0 + 1 == obj._length",
}
SAFE_METHODS = {
    **dict.fromkeys(["startswith", "endswith", "strip", "lstrip", "rstrip", "split", "rsplit"], "str"),
    **dict.fromkeys(["get", "items", "keys", "values"], "dict"),
}
"""Methods that change nothing and return no more than they are given, each with the type that has it."""


class CodeGenerator(compiler.CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: compiler.Frame | None = None) -> None:
        self._namespaces = {reference.name for reference in node.find_all(nodes.NSRef)}
        super().visit_Template(node, frame)

    def visit_Getattr(self, node: nodes.Getattr, frame: compiler.Frame) -> None:
        name, variable = node.attr, node.node.name if isinstance(node.node, nodes.Name) else None
        if name.startswith("_") or hasattr(dict, name):
            super().visit_Getattr(node, frame)
            return
        # The variable's name only suggests which type to test for.
        if variable == "loop" and name in LOOP_ATTRIBUTES:
            kind, value = "ListLoop", LOOP_ATTRIBUTES[name]
        elif variable in self._namespaces:
            kind, value = f"Namespace and {name!r} in (values := obj.values)", f"values[{name!r}]"
        else:
            is_lenient = self.environment.undefined is jinja2.Undefined
            absent = f"missing_key({name!r})" if is_lenient else f"undefined(obj=obj, name={name!r})"
            kind, value = "dict", f"(obj[{name!r}] if {name!r} in obj else {absent})"
        self._write_choice(value, node.node, kind, f"environment.getattr(obj, {name!r})", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: compiler.Frame) -> None:
        if not (isinstance(node.arg, nodes.Const) and isinstance(key := node.arg.value, str)):
            super().visit_Getitem(node, frame)
            return
        kind = f"dict and {key!r} in obj"
        self._write_choice(f"obj[{key!r}]", node.node, kind, f"environment.getitem(obj, {key!r})", frame)

    def visit_NSRef(self, node: nodes.NSRef, frame: compiler.Frame) -> None:
        self.writeline(f"{frame.symbols.ref(node.name)}.values[{node.attr!r}]")

    def visit_Call(self, node: nodes.Call, frame: compiler.Frame, forward_caller: bool = False) -> None:
        method, is_simple = node.node, not (forward_caller or node.kwargs or node.dyn_args or node.dyn_kwargs)
        if not (is_simple and isinstance(method, nodes.Getattr) and method.attr in SAFE_METHODS):
            super().visit_Call(node, frame, forward_caller=forward_caller)
            return
        checked = f"sandboxed_method(context, obj, {method.attr!r})"
        self._write_choice(f"obj.{method.attr}", method.node, SAFE_METHODS[method.attr], checked, frame)
        self.write("(")
        for argument in node.args:
            self.visit(argument, frame)
            self.write(", ")
        self.write(")")

    def _write_choice(self, fast: str, obj: nodes.Node, kind: str, checked: str, frame: compiler.Frame) -> None:
        self.write(f"({fast} if type(obj := ")
        self.visit(obj, frame)
        self.write(f") is {kind} else {checked})")


class ListLoop(LoopContext):
    """Jinja's `loop` for a list, which needs no looking ahead."""

    _iterable: list[Any]
    _recurse, depth0 = None, 0

    def __init__(self, items: list[Any], undefined: type[jinja2.Undefined]) -> None:
        self._iterable, self._length, self._undefined = items, len(items), undefined

    def __iter__(self) -> Iterator[tuple[Any, "ListLoop"]]:  # type: ignore[override]
        for self.index0, item in enumerate(self._iterable):  # noqa: B020
            yield item, self

    def __repr__(self) -> str:
        return f"<LoopContext {self.index}/{self.length}>"

    @property
    def last(self) -> bool:
        return self.index0 + 1 == self._length

    @property
    def previtem(self) -> Any:
        return self._iterable[self.index0 - 1] if self.index0 else self._undefined("there is no previous item")

    @property
    def nextitem(self) -> Any:
        return self._undefined("there is no next item") if self.last else self._iterable[self.index0 + 1]


class Namespace(utils.Namespace):
    """Jinja's `namespace()`, with its values in a plain dict that generated code can read."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.values = dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in self.values:
            raise AttributeError(name)
        return self.values[name]

    def __repr__(self) -> str:
        return "<Namespace>"  # printing nested ones could take exponential time


@lru_cache(maxsize=1024)
def _missing_key(name: str) -> jinja2.Undefined:
    return jinja2.Undefined(obj={}, name=name)


def _sandboxed_method(context: Context, obj: Any, name: str) -> Callable[..., Any]:
    environment: Any = context.environment
    return partial(environment.call, context, environment.getattr(obj, name))


def _loop(items: Any, undefined: type[jinja2.Undefined], *recursion: Any) -> LoopContext:
    if type(items) is list and not recursion:
        return ListLoop(items, undefined)
    return LoopContext(items, undefined, *recursion)


RUNTIME = {
    "Namespace": Namespace,
    "ListLoop": ListLoop,
    "LoopContext": _loop,
    "missing_key": _missing_key,
    "sandboxed_method": _sandboxed_method,
}
"""The globals that generated code needs."""
