"""Jinja as transformers sets it up for chat templates, which are a stranger's code.

Most of a template's time goes on the sandbox's checks of `message.role`, `loop.first` and the
like. Where the type of a value settles what those checks would find, they are left out.
"""

import builtins
import json
from collections.abc import Callable
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})
_HARMLESS_METHODS: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset(
        {"endswith", "lstrip", "replace", "rstrip", "split", "startswith", "strip"},
    ),
}


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. It prints its body, in a scope of its own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_print"), [], [], body).set_lineno(line)

    def _print(self, caller: Callable[[], str]) -> str:
        return caller()


class _Namespace(Namespace):
    """With no private names, through which a template could pose as another kind of object."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise SecurityError(f"A namespace may not have an attribute named {name!r}.")
        Namespace.__setitem__(self, name, value)


class _DictMaker:
    """In place of the class, whose methods would change any dict that they were given."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _Inliner(CodeGenerator):
    """Writes the commonest look-ups into the compiled code, where they cost no call."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name = node.attr
        if name in _DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
        elif name in _LOOP_ATTRIBUTES:
            value = self.temporary_identifier()
            self.write(f"({value}.{name} if type({value} := ")
            self.visit(node.node, frame)
            self.write(f") is LoopContext else environment.getattr({value}, {name!r}))")
        else:
            self._write_key(node.node, name, "getattr", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = node.arg.value if isinstance(node.arg, nodes.Const) else None
        if type(key) is str and key not in _DICT_ATTRIBUTES:
            self._write_key(node.node, key, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def _write_key(self, owner: nodes.Node, key: str, otherwise: str, frame: Frame) -> None:
        value = self.temporary_identifier()
        missing = f"environment.undefined(None, {value}, {key!r})"
        self.write(f"(({value}[{key!r}] if {key!r} in {value} else {missing}) if type({value} := ")
        self.visit(owner, frame)
        self.write(f") is dict else environment.{otherwise}({value}, {key!r}))")


class _Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _Inliner

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if attribute in _HARMLESS_METHODS.get(kind, ()):
            return builtins.getattr(obj, attribute)
        if kind is _Namespace and not attribute.startswith("_"):
            # Whatever it holds has come through the sandbox already.
            value = builtins.getattr(obj, attribute, self)
            if value is not self:
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType and type(function.__self__) in _HARMLESS_METHODS:
            kwargs.pop("_loop_vars", None)  # Jinja's own, for functions that take the context
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


SANDBOX = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
)
SANDBOX.filters["tojson"] = _to_json
SANDBOX.globals.update(
    raise_exception=_raise_exception,
    strftime_now=_strftime_now,
    namespace=_Namespace,
    dict=_DictMaker(),
)
