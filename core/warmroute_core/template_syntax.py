"""Reads a chat template's syntax tree, to tell whether it wants content as a list of parts.

Engines guess this, each in its own way, and the guess changes the tokens. So these functions are
right when they agree with the engine, and not when they agree with the template.
"""

import re
from collections.abc import Collection, Iterator

import jinja2
from jinja2 import nodes

_TRANSFORMERS_TAG = re.compile(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}")
_parser = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])


def loops_over_content(source: str) -> bool:
    """As vLLM tells it: it follows `messages` to each message, and its content into one macro."""
    tree = _parse(source)
    lists = _aliases(tree, "messages")
    targets = [loop.target for loop in tree.find_all(nodes.For) if _path(loop.iter) in lists]
    messages = {each.name for each in targets if isinstance(each, nodes.Name)}
    if not all(isinstance(each, nodes.Name) for each in targets):
        return False  # vLLM gives up on a loop that unpacks
    names_in_macros = {
        id(loop): _given_content(tree, macro, messages)
        for macro in tree.find_all(nodes.Macro)
        for loop in macro.find_all(nodes.For)
    }
    for loop in tree.find_all(nodes.For):
        names = names_in_macros.get(id(loop), {"content"})
        is_named = isinstance(loop.iter, nodes.Name) and loop.iter.name in names
        if is_named or _is_content(loop.iter, messages):
            return isinstance(loop.target, nodes.Name)
    return False


def loops_over_content_of(source: str, messages: Collection[str]) -> bool:
    """Whether any loop runs over the content of a variable with one of these names."""
    return any(_is_content(loop.iter, messages) for loop in _parse(source).find_all(nodes.For))


def _parse(source: str) -> nodes.Template:
    return _parser.parse(_TRANSFORMERS_TAG.sub("", source))


def _aliases(tree: nodes.Template, name: str) -> set[str]:
    """All that is set from it, anywhere. Scopes and order do not count."""
    assignments, known = list(_assignments(tree)), {name}
    while more := {target for target, value in assignments if _path(value) in known} - known:
        known |= more
    return known


def _assignments(tree: nodes.Template) -> Iterator[tuple[str, nodes.Node]]:
    for each in tree.find_all(nodes.Assign):
        target, value = each.target, each.node
        if isinstance(target, nodes.NSRef):
            yield f"{target.name}.{target.attr}", value
        elif isinstance(target, nodes.Name):
            yield target.name, value
            if isinstance(value, nodes.Call) and _calls(value, "namespace"):
                yield from ((f"{target.name}.{field.key}", field.value) for field in value.kwargs)


def _given_content(tree: nodes.Template, macro: nodes.Macro, messages: set[str]) -> set[str]:
    """The parameters to which some call passes a message's content."""
    names = [parameter.name for parameter in macro.args]
    return {
        name
        for call in tree.find_all(nodes.Call)
        if _calls(call, macro.name)
        for name, value in (
            *zip(names, call.args, strict=False),
            *((keyword.key, keyword.value) for keyword in call.kwargs),
        )
        if name in names and _is_content(value, messages)
    }


def _calls(call: nodes.Call, name: str) -> bool:
    return isinstance(call.node, nodes.Name) and call.node.name == name


def _is_content(node: nodes.Node, messages: Collection[str]) -> bool:
    match _bare(node):
        case (
            nodes.Getattr(node=nodes.Name(name=name), attr="content")
            | nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value="content"))
        ):
            return name in messages
    return False


def _path(node: nodes.Node) -> str | None:
    """`name` or `name.attribute`, if the expression is one of those."""
    match _bare(node):
        case nodes.Name(name=name):
            return name
        case nodes.Getattr(node=nodes.Name(name=name), attr=attribute):
            return f"{name}.{attribute}"
    return None


def _bare(node: nodes.Node) -> nodes.Node:
    """Without its filters, tests and slices."""
    match node:
        case (
            nodes.Filter(node=nodes.Node() as inner)
            | nodes.Test(node=inner)
            | nodes.Getitem(node=inner, arg=nodes.Slice())
        ):
            return _bare(inner)
    return node
