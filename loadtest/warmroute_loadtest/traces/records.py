"""One entry of a file, in any format, which knows where it stands."""

import functools
import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from warmroute_core.bodies import Json
from warmroute_core.errors import quote
from warmroute_loadtest.traces.trace import TraceError

TokenCount = Annotated[int, msgspec.Meta(ge=0, le=10**8)]
Notes = Counter[str]
"""Sentences for the report. `{count}` in one stands for how often it was added."""

_S = TypeVar("_S", bound=msgspec.Struct)
_TIME_FIELDS = ("timestamp", "relative_timestamp", "starttime", "t")
_JSON_START = re.compile(r'\s*(\{|\[\s*[]{"\d-])')


class TraceRecord(NamedTuple):
    place: str
    fields: Json
    is_table_row: bool = False
    columns: Mapping[str, str] = {}
    """The file's own name for each field that a reader has renamed."""

    def error(self, problem: object) -> TraceError:
        return TraceError(f"{self.place}: {problem}")

    def respelled(self) -> "TraceRecord":
        """Without its nulls, and with each name in lower case and with underscores."""
        given = self.fields.items()
        return self._replace(fields={spelling(k): v for k, v in given if v is not None})

    def read_as(self, kind: type[_S]) -> _S:
        given = {name: value for name, value in self.fields.items() if value is not None}
        try:
            return msgspec.convert(given, kind, strict=False)
        except msgspec.ValidationError as error:
            problem = str(error).replace("$.", "").replace(" | null", "")
            name = problem.rpartition(" - at ")[2].strip("`")
            if name in given:
                value, column = quote(given[name], 40), self.columns.get(name, name)
                if name in _TIME_FIELDS:
                    problem = f"`{column}` is {value}. Give a number like 12.5, or an RFC 3339 time"
                else:
                    is_count = problem.startswith("Expected `int`, got `str`")
                    problem = problem.removesuffix(f"`{name}`") + f"`{column}`"
                    problem += f". It is {value}" + ". Give a whole number, like 1200" * is_count
            raise self.error(problem) from None

    def listed(self, name: str) -> list["TraceRecord"]:
        """The objects in a field, if it is a list of nothing else."""
        items = self.fields.get(name)
        if not (isinstance(items, list) and all(isinstance(each, dict) for each in items)):
            return []
        return [TraceRecord(f"{self.place}, {name}[{at}]", each) for at, each in enumerate(items)]

    def decoded(self, name: str) -> Any:
        """A field of JSON, which tables and databases keep as text."""
        value = self.fields.get(name)
        if not (isinstance(value, str) and _JSON_START.match(value)):
            return value
        try:
            return msgspec.json.decode(value)
        except (ValueError, RecursionError) as error:
            raise self.error(f"the text of `{name}` is not whole JSON ({error})") from None


@functools.lru_cache(1024)
def spelling(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def sentences(notes: Notes) -> list[str]:
    return [note.replace("{count}", f"{count:,}") for note, count in notes.items()]
