"""Jinja's sandbox keeps a template from files and from Python. This one also limits its time and the text it builds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sized
from itertools import islice, repeat
from math import prod
from operator import length_hint
from time import monotonic
from typing import Any

from jinja2 import Template, Undefined, nodes, pass_context
from jinja2.compiler import Frame
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import missing
from jinja2.visitor import NodeTransformer

from launcher.chat.codegen import RUNTIME, CodeGenerator, Namespace

MAX_SECONDS = 10
FREE_CHARACTERS = 1_000_000
"""What a rendering may build besides its copies of the variables."""
PIECES_PER_COUNT = 32
_MISSING = repeat(missing).__next__
EXPANDING = {"replace", "join", "indent", "center", "ljust", "rjust", "zfill", "expandtabs", "batch", "slice"}
"""Methods and filters whose result can be their subject times an argument, so their size is checked in advance."""
NOT_GROWING = {"length", "trim", "first", "last", "default", "items", "list", "safe", "selectattr", "rejectattr"}
"""Common filters whose result need not be counted."""


class LimitError(Exception):
    """Says which limit a template passed, such as "runs for more than 10 s"."""


class _Context(Context):
    """The state of one rendering, with what is left of its limits."""

    deadline: float
    characters_left = limit = FREE_CHARACTERS

    def require(self, characters: int) -> None:
        if characters > self.characters_left and self.limit == FREE_CHARACTERS:
            # Measured only now, since few renderings get this far. Some templates copy all the text at each message.
            allowance = (100 + 4 * length_hint(self.parent.get("messages"))) * len(str(self.parent))
            self.limit += allowance
            self.characters_left += allowance
        if characters > self.characters_left:
            raise LimitError(f"builds more than {self.limit:,} characters")

    def derived(self, locals: dict[str, Any] | None = None) -> Context:
        context: Any = super().derived(locals)
        context.deadline = self.deadline
        return context


class _TimedCodeGenerator(CodeGenerator):
    def blockvisit(self, body: Iterable[nodes.Node], frame: Frame) -> None:
        if frame.loop_frame and not frame.soft_frame:  # a loop's own body, and not an `if` inside it
            self.writeline("if monotonic() > context.deadline: raise too_slow()")
        super().blockvisit(body, frame)


class Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _TimedCodeGenerator
    context_class = _Context
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        # The optimizer would run filters while compiling, outside the limits.
        super().__init__(optimized=False, **options)
        self.filters |= {name: _checked(name, self.filters[name]) for name in EXPANDING & self.filters.keys()}
        self.filters |= filters | {"count_text": _count_text}
        self.tests["string"] = str.__instancecheck__  # Jinja's own test, without a Python frame
        self.globals["namespace"] = Namespace
        del self.globals["lipsum"]  # random filler of any length

    def limited_template(self, tree: nodes.Template) -> Template:
        template = self.from_string(_AddCounting(tree).visit(tree).set_environment(self))
        template.root_render_func.__globals__.update(RUNTIME, monotonic=monotonic, too_slow=_too_slow)
        return template

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is Namespace:
            is_set = attribute in obj.values and not attribute.startswith("_")
            return obj.values[attribute] if is_set else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is list and type(argument) is int and 0 <= argument < len(obj):
            return obj[argument]
        return self.getattr(obj, str(argument)) if type(obj) is Namespace else super().getitem(obj, argument)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is Namespace or type(function) is Macro:
            # Jinja adds these two for functions that take the context.
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            if function is Namespace:
                return Namespace(*args, **kwargs)
            if monotonic() > context.deadline:
                raise _too_slow()
            return function(context.eval_ctx, *args, **kwargs)
        if (name := getattr(function, "__name__", "")) in EXPANDING:
            context.require(_largest_result(name, getattr(function, "__self__", ""), *args))
        return _count_text(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" or not isinstance(left, int | float):
            context.require(_largest_result(operator, left, right))
        elif not isinstance(right, int | float):
            context.require(_largest_result(operator, right, left))
        return _count_text(context, super().call_binop(context, operator, left, right))


def render(template: Template, variables: dict[str, Any]) -> str:
    """`variables` includes the environment's globals. Jinja's own `render` would copy them all twice."""
    context = _Context(template.environment, variables, None, template.blocks)
    context.deadline = monotonic() + MAX_SECONDS
    context.vars = defaultdict(_MISSING, variables)
    context.resolve_or_missing = context.vars.__getitem__  # type: ignore[method-assign,assignment]
    pieces, text = template.root_render_func(context), []
    while True:
        batch = list(islice(pieces, PIECES_PER_COUNT))
        text.append(_count_text(context, "".join(batch)))
        if len(batch) < PIECES_PER_COUNT:
            return "".join(text)


class _AddCounting(NodeTransformer):
    """Rewrites a template so that it counts the text that it joins or prints."""

    def __init__(self, tree: nodes.Template) -> None:
        # What is printed outside these goes straight to `render`, which counts it.
        buffering = (nodes.Macro, nodes.CallBlock, nodes.FilterBlock, nodes.AssignBlock, nodes.Block, nodes.For)
        blocks = (block for block in tree.find_all(buffering) if getattr(block, "recursive", True))
        self._buffered = {id(output) for block in blocks for output in block.find_all(nodes.Output)}

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        if id(node) in self._buffered:
            return self.visit_Concat(node)
        node.nodes = [self._uncounted(child) for child in node.nodes]
        return node

    def visit_Concat(self, node: nodes.Output | nodes.Concat) -> nodes.Node:
        node.nodes = [_counted(self.visit(child)) for child in node.nodes]
        return node

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        node.left, node.right = self._uncounted(node.left), self.visit(node.right)  # a + b + c is counted once
        return _counted(node)

    def visit_List(self, node: nodes.Expr) -> nodes.Node:
        is_constant = all(isinstance(child, nodes.Const) for child in node.iter_child_nodes())
        is_assigned_to = getattr(node, "ctx", "load") != "load"
        return node if is_constant or is_assigned_to else _counted(self.generic_visit(node))

    visit_Tuple = visit_Dict = visit_List

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        return node if node.name in NOT_GROWING else _counted(node)

    def _uncounted(self, node: nodes.Expr) -> Any:
        """The node with its parts rewritten. A sum is left for whatever takes it to count."""
        visited: Any = self.visit(node)
        return visited.node if isinstance(node, nodes.Add) else visited


def _counted(node: nodes.Node) -> nodes.Filter:
    if isinstance(node, nodes.Filter) and node.name == "count_text":
        return node
    return nodes.Filter(node, "count_text", [], [], None, None, lineno=node.lineno)


@pass_context
def _count_text(context: _Context, value: Any) -> Any:
    if type(value) is str:
        context.characters_left -= len(value)
    elif not isinstance(value, Undefined):  # a strict one cannot be printed, and may be on its way to `default`
        context.characters_left -= len(str(value))
    if context.characters_left < 0:
        context.require(0)
    return value


def _too_slow() -> LimitError:
    return LimitError(f"runs for more than {MAX_SECONDS} s")


def _checked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @pass_context
    def checked(context: _Context, *args: Any, **kwargs: Any) -> Any:
        context.require(_largest_result(name, *args, *kwargs.values()))
        return context.call(function, *args, **kwargs)

    return checked


def _largest_result(name: str, subject: Any, *arguments: Any) -> int:
    if name == "replace":
        return str(subject).count(str(arguments[0])) * len(str(arguments[1]))
    if name == "join":  # the separator is written once for each item
        return prod(len(value if isinstance(value, Sized) else str(value)) for value in (subject, *arguments))
    sizes = [value if isinstance(value, int) else len(str(value)) for value in arguments]
    if name in ("batch", "slice"):  # they add only their filler
        return prod(size or 1 for size in sizes)
    return (len(str(subject)) or 1) * max(sizes, default=1)
