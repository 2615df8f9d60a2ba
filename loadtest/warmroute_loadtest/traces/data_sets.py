"""Reads aiperf's and guidellm's data sets, as the requests that those programs would send."""

import random
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from warmroute_core.bodies import Json
from warmroute_core.errors import quote
from warmroute_loadtest.traces.api_requests import WRAPPERS, TextRequest
from warmroute_loadtest.traces.records import Notes, TokenCount, TraceRecord, spelling
from warmroute_loadtest.traces.times import Delay, RecordedTime, Timestamp
from warmroute_loadtest.traces.trace import ASSUMED_OUTPUT_TOKENS, ApiPath, Body

_COLUMNS = {
    "text": (
        "text_input",
        "prompt",
        "instruction",
        "question",
        "input",
        "context",
        "content",
        "text",
    ),
    "system": ("system_prompt", "system", "prefix"),
    "messages": ("messages", "chat_messages"),
    "tools": ("tools", "functions", "tool_definitions"),
    "output_length": ("output_length", "output_tokens_count", "completion_tokens_count"),
    "relative_timestamp": ("relative_timestamp",),
    "image": ("image", "picture", "photo", "img"),
    "audio": ("audio", "sound", "voice", "speech"),
    "video": ("video", "clip"),
}
"""For each field of a turn, the columns that it can come from. The first that a row has counts."""
_FIELDS = {name: field for field, names in _COLUMNS.items() for name in names}
_RANKS = {name: rank for rank, name in enumerate(_FIELDS)}
_COLUMN = re.compile(rf"({'|'.join(_FIELDS)})(?:e?s)?(?:_(\d{{1,6}}))?")
"""guidellm's: it may be a plural, and may end in its turn's number."""
_NEVER_IN_A_REQUEST = re.compile(
    r"(system_prompt|prefix(es)?|(output|completion)_tokens_count|relative_timestamp)(_\d+)?"
)
_FIRST_TURN_ONLY = re.compile("(relative_)?timestamp|system(_prompt)?|prefix")
_MEDIA = ("image", "audio", "video")
_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("assistant", "bard", "bing", "chatgpt", "gpt"), "assistant"),
}
_ODD_SPEAKERS = "Unknown speakers, such as {speaker}, count as the assistant in {count} messages."
_MAX_ANSWER_TOKENS = 200_000
_ANSWER_WORDS = (" the", " and", " way", " day", " man", " for", " you", " not")
"""A token each, whether a tokenizer counts them or a token is taken to be 4 bytes."""
_MADE_UP = "The file has no answers. In a chat's history, made-up words of their length stand in."


class _NamedContents(msgspec.Struct):
    contents: list[str] = []


_Contents = str | list[str | _NamedContents]


class _DataSetTurn(msgspec.Struct):
    text: _Contents = []
    image: _Contents = []
    audio: _Contents = []
    video: _Contents = []
    role: str = "user"
    system: str | None = None
    messages: list[Json] = []
    tools: list[Json] | None = None
    model: str | None = None
    max_tokens: TokenCount | None = None
    cache_salt: str | None = None
    extra: Json = {}
    output_length: TokenCount | None = None
    timestamp: Timestamp | None = None
    relative_timestamp: Timestamp | None = None
    delay: Delay | None = None
    answer: Any = None


def is_column(name: str) -> bool:
    return name in ("turns", "conversations") or bool(_COLUMN.fullmatch(name))


def is_row(record: TraceRecord) -> bool:
    """`messages`, `prompt` and `input` are an API's too, unless other columns show otherwise."""
    given = {name: value for name, value in record.fields.items() if value is not None}
    if any(isinstance(given.get(name), dict) for name in WRAPPERS):
        return False
    names = {*map(spelling, given)}
    fields = [_FIELDS[match[1]] for name in names if (match := _COLUMN.fullmatch(name))]
    if record.is_table_row or not given.keys() & {"messages", "prompt", "input"}:
        has_turns = any(isinstance(given.get(name), list) for name in ("turns", "conversations"))
        return has_turns or any(field in ("text", "messages", *_MEDIA) for field in fields)
    if any(map(_NEVER_IN_A_REQUEST.fullmatch, names)):
        return True
    is_text = isinstance(given.get("prompt", given.get("input")), str)
    is_request = names & {"model", "messages", "instructions"} or isinstance(
        given.get("text"), dict
    )
    if is_request or not is_text:
        return False
    return fields.count("text") > 1 or any(field in ("system", *_MEDIA) for field in fields)


class DataSetReader:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._histories: dict[object, list[Json]] = defaultdict(list)
        self._odd_speaker = ""
        """The first that we did not know, as an example of them all."""

    def read(self, record: TraceRecord) -> Iterator[TextRequest]:
        """A request for each of its turns."""
        record = record.respelled()
        turns = [(each.place, each.read_as(_DataSetTurn)) for each in self._turns(record)]
        session = record.fields.get("session", record.fields.get("session_id"))
        session = session if session is None else str(session)
        if len(turns) > 1 and session is None:
            session = record.place
        # aiperf adds a session's history to these, and sends its other rows as they are.
        keeps_history = session is not None and (
            len(turns) > 1 or not record.fields.keys().isdisjoint(("turns", "text_input"))
        )
        history = self._histories[session] if keeps_history else []
        for at, (place, turn) in enumerate(turns):
            if not (added := _messages_of(turn)):
                raise TraceRecord(place, {}).error("its prompt is empty")
            if history and turn.answer is None and not turn.messages:
                self._notes[_MADE_UP] += 1
            history += added
            yield TextRequest(
                _time_of(place, turn, session, is_follow_up=at > 0),
                _body_of(turn, history, is_chat=keeps_history),
                turn.output_length,
            )
            if keeps_history:
                history.append(_answer_to(turn, seed=f"{session} {len(history)}"))

    def _turns(self, record: TraceRecord) -> list[TraceRecord]:
        beside = {k: v for k, v in record.fields.items() if k not in ("turns", "conversations")}
        listed = record.fields.get("turns")
        if isinstance(listed, list):
            rows = [each if isinstance(each, dict) else {"text": each} for each in listed]
        elif messages := record.listed("conversations"):
            rows = _exchanges([self._with_role(each.fields) for each in messages])
        else:
            return self._by_column(record)
        if not rows:
            self._notes["Left out {count} of the conversations, which have no question."] += 1
        later = {k: value for k, value in beside.items() if not _FIRST_TURN_ONLY.fullmatch(k)}
        nested = (
            TraceRecord(f"{record.place}, turn {at + 1}", (later if at else beside) | row)
            for at, row in enumerate(rows)
        )
        return [turn for each in nested for turn in self._by_column(each.respelled())]

    def _with_role(self, message: Json) -> Json:
        """One of ShareGPT's messages, as a chat's."""
        speaker = spelling(str(message.get("from") or message.get("role")))
        if speaker not in _ROLES:
            self._odd_speaker = self._odd_speaker or quote(speaker, 40)
            self._notes[_ODD_SPEAKERS.replace("{speaker}", self._odd_speaker)] += 1
        text = message.get("value", message.get("content"))
        return {"role": _ROLES.get(speaker, "assistant"), "content": text}

    def _by_column(self, record: TraceRecord) -> list[TraceRecord]:
        """Its turns, with the field's name in the place of each column's."""
        columns = [match for name in record.fields if (match := _COLUMN.fullmatch(name))]
        others = {k: value for k, value in record.fields.items() if not _COLUMN.fullmatch(k)}
        turns: dict[int, Json] = defaultdict(dict)
        names: dict[int, dict[str, str]] = defaultdict(dict)
        for match in sorted(columns, key=lambda match: (_RANKS[match[1]], match[0])):
            number = int(match[2] or 0)
            field, turn = _FIELDS[match[1]], turns[number]
            value = (
                record.decoded(match[0])
                if field in ("messages", "tools")
                else record.fields[match[0]]
            )
            if field in turn and value:
                note = f"Left `{match[0]}` out of {{count}} of the prompts: another column is read."
                self._notes[note] += 1
            elif value != "":
                turn[field], names[number][field] = value, match[0]
        prompts = [n for n in sorted(turns) if turns[n].keys() & {"text", "messages", *_MEDIA}]
        if not prompts:
            return [TraceRecord(record.place, others)]
        for each in (turns, names):  # such as `prefix`, and then `prompt_1`
            each[prompts[0]] = each[min(turns)] | each[prompts[0]]
        later = {k: value for k, value in others.items() if k != "timestamp"}
        return [
            TraceRecord(record.place, (later if at else others) | turns[n], columns=names[n])
            for at, n in enumerate(prompts)
        ]


def _exchanges(messages: list[Json]) -> list[Json]:
    """A chat's messages, as turns that have their answers."""
    turns: list[Json] = []
    earlier: list[Json] = []
    for message in messages:
        if message["role"] != "assistant" or not earlier:
            earlier.append(message)
        else:
            turns.append({"messages": earlier, "answer": message["content"]})
            earlier = []
    return turns + [{"messages": earlier}] * any(each["role"] == "user" for each in earlier)


def _messages_of(turn: _DataSetTurn) -> list[Json]:
    texts = _flat(turn.text)
    parts: list[Any] = [{"type": "text", "text": text} for text in texts]
    for kind in _MEDIA:
        urls = _flat(getattr(turn, kind))
        parts += [{"type": f"{kind}_url", f"{kind}_url": {"url": url}} for url in urls]
    content = texts[0] if len(texts) == len(parts) == 1 else parts
    messages = turn.messages + [{"role": turn.role, "content": content}] * bool(parts)
    return [{"role": "system", "content": turn.system}] * bool(messages and turn.system) + messages


def _flat(given: _Contents) -> list[str]:
    items = [given] if isinstance(given, str) else given
    texts = (
        text for each in items for text in ([each] if isinstance(each, str) else each.contents)
    )
    return [text for text in texts if text]


def _time_of(place: str, turn: _DataSetTurn, session: object, is_follow_up: bool) -> RecordedTime:
    if turn.relative_timestamp is not None:
        return RecordedTime(place, turn.relative_timestamp, session, unit="s")
    delay_ms = 0.0 if turn.delay is None and is_follow_up else turn.delay
    return RecordedTime(place, turn.timestamp, session, delay_ms)


def _body_of(turn: _DataSetTurn, history: list[Json], is_chat: bool) -> Body:
    given = {"model": turn.model, "max_tokens": turn.max_tokens, "cache_salt": turn.cache_salt}
    fields = {name: value for name, value in given.items() if value} | turn.extra
    content = history[0].get("content")
    if (
        len(history) == 1
        and isinstance(content, str)
        and not (is_chat or turn.messages or turn.tools)
    ):
        return Body(ApiPath.COMPLETIONS, {"prompt": content} | fields)
    if turn.tools:
        tools = [t if "function" in t else {"type": "function", "function": t} for t in turn.tools]
        fields = {"tools": tools} | fields
    return Body(ApiPath.CHAT, {"messages": [*history]} | fields)


def _answer_to(turn: _DataSetTurn, seed: str) -> Json:
    tokens = min(turn.output_length or ASSUMED_OUTPUT_TOKENS, _MAX_ANSWER_TOKENS)
    if isinstance(turn.answer, str):
        return {"role": "assistant", "content": turn.answer}
    words = random.Random(seed).choices(_ANSWER_WORDS, k=tokens)
    return {"role": "assistant", "content": "".join(words)}
