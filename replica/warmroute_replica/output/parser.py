"""Divides an answer's text into what the APIs tell apart: text and tool calls."""

from warmroute_replica.output.tool_formats import ToolOptions
from warmroute_replica.output.tool_parser import OutputPiece, ToolCallParser


class OutputParser:
    """For one answer. However its text is cut, the pieces add up to the same."""

    def __init__(self, tools: ToolOptions | None) -> None:
        self._tool_parser = ToolCallParser(tools) if tools else None

    @property
    def has_calls(self) -> bool:
        return bool(self._tool_parser and self._tool_parser.calls)

    def add(self, text: str, *, is_last: bool) -> list[OutputPiece]:
        return self._tool_parser.add(text, is_last=is_last) if self._tool_parser else [text]
