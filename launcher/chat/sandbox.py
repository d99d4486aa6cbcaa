"""Jinja's sandbox keeps a template from files and from Python. This one also limits its time and the text it builds."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

from jinja2 import Template, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from launcher.errors import InputError

MAX_SECONDS = 10
MEND = "mend the model's template, or download it again"
JOINERS = (nodes.Output, nodes.Add, nodes.Concat, nodes.List, nodes.Tuple, nodes.Pair)
STRETCHERS = {"replace", "join", "indent", "center", "ljust", "rjust", "zfill", "expandtabs", "batch", "slice"}
"""Methods and filters whose result can be their subject times an argument, too much to measure once it is made."""


class RunawayError(InputError):
    """The template went past a limit, as opposed to failing."""


@dataclass(slots=True)
class _Budget:
    characters: int
    deadline: float
    spent: int = 0


_budget: ContextVar[_Budget] = ContextVar("budget")


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, **filters: Callable[..., Any]) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters = {name: _metered(name, function) for name, function in (self.filters | filters).items()}
        self.filters["spend"] = _spend
        del self.globals["lipsum"]  # random filler of any length

    def metered_template(self, tree: nodes.Template) -> Template:
        """Rewrites the tree, so that whatever it joins or prints is counted first, and so is each turn of a loop."""
        for node in list(tree.find_all(JOINERS)):
            if getattr(node, "ctx", "load") == "load":  # a tuple can also be assigned to
                for field, value in node.iter_fields(exclude=("ctx",)):
                    setattr(node, field, [*map(_spending, value)] if isinstance(value, list) else _spending(value))
        for loop in list(tree.find_all(nodes.For)):
            loop.body.insert(0, nodes.ExprStmt(_spending(nodes.Const(" ")), lineno=loop.lineno))
        return self.from_string(tree.set_environment(self))  # type: ignore[arg-type]

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (name := getattr(function, "__name__", "")) in STRETCHERS:
            _foresee(name, getattr(function, "__self__", ""), *args)
        return _spend(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" or not isinstance(left, int | float):
            _foresee(operator, left, right)
        elif not isinstance(right, int | float):
            _foresee(operator, right, left)
        return _spend(super().call_binop(context, operator, left, right))


def render(template: Template, variables: dict[str, Any], characters: int) -> str:
    """Raises RunawayError once the template has handled that many characters, or has taken too long."""
    token = _budget.set(_Budget(characters, time.monotonic() + MAX_SECONDS))
    try:
        return template.render(variables)
    finally:
        _budget.reset(token)


def _spending(node: nodes.Expr) -> nodes.Expr:
    if isinstance(node, nodes.Add | nodes.Concat):  # its own parts are counted
        return node
    return nodes.Filter(node, "spend", [], [], None, None, lineno=node.lineno)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        _afford(0)  # fails outside a rendering, which keeps Jinja from running the filter as it compiles
        if name in STRETCHERS:
            _foresee(name, *args[hasattr(function, "jinja_pass_arg") :], *kwargs.values())
        return _spend(function(*args, **kwargs))

    return metered


def _spend(value: Any) -> Any:
    budget = _budget.get()
    budget.spent += len(str(value))
    if budget.spent > budget.characters:
        _afford(budget.spent)
    if time.monotonic() > budget.deadline:
        raise RunawayError(f"the chat template runs for more than {MAX_SECONDS} s on one conversation", fix=MEND)
    return value


def _foresee(name: str, subject: Any, *arguments: Any) -> None:
    if name == "replace":
        _afford(str(subject).count(str(arguments[0])) * len(str(arguments[1])))
    else:
        largest = max((value if isinstance(value, int) else len(str(value)) for value in arguments), default=1)
        _afford((len(str(subject)) or 1) * largest)


def _afford(characters: int) -> None:
    if characters > (most := _budget.get().characters):
        raise RunawayError(f"the chat template builds more than {most:,} characters from one conversation", fix=MEND)
