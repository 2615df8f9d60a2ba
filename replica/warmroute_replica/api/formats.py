"""The JSON of an answer, in the two shapes that OpenAI gives it."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import ClassVar

from warmroute_core.bodies import Json
from warmroute_replica.engine.generation import Generation, TokenOutput
from warmroute_replica.model.logprobs import TokenLogprob
from warmroute_replica.output.detokenizer import Vocabulary
from warmroute_replica.output.tool_formats import ToolOptions
from warmroute_replica.output.tool_parser import ToolCallDelta, ToolCallParser


class Format(ABC):
    """Made for one request, since a stream's later pieces depend on its earlier ones."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    piece_object: ClassVar[str]
    has_one_prompt: ClassVar[bool]
    """If so, what is said of the prompt goes beside the choices and not inside each."""
    opening: ClassVar[Json | None] = None
    """A piece that comes before a choice's first token. SDKs count logprobs in it twice."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    @abstractmethod
    def whole(self, outputs: list[TokenOutput]) -> Json: ...

    @abstractmethod
    def piece(self, output: TokenOutput) -> Json: ...

    @abstractmethod
    def logprobs(self, outputs: list[TokenOutput]) -> Json: ...

    def prompt_logprobs(self, generation: Generation) -> list[Json | None]:
        """In vLLM's shape. The first token has nothing before it to be predicted from."""
        return [None] + [
            {
                str(token): {
                    "logprob": logprob,
                    "rank": rank,
                    "decoded_token": self._vocabulary.spell([token]),
                }
                for token, logprob, rank in (position.chosen, *position.top)
            }
            for position in generation.prompt_logprobs
        ]


class ChatFormat(Format):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    piece_object = "chat.completion.chunk"
    has_one_prompt = True
    opening: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}}

    def whole(self, outputs: list[TokenOutput]) -> Json:
        return {"message": {"role": "assistant", "content": _text(outputs), "refusal": None}}

    def piece(self, output: TokenOutput) -> Json:
        return {"delta": {"content": output.text}}

    def logprobs(self, outputs: list[TokenOutput]) -> Json:
        content = [
            self._describe(position.chosen)
            | {"top_logprobs": [self._describe(candidate) for candidate in position.top]}
            for output in outputs
            if (position := output.logprobs)
        ]
        return {"content": content, "refusal": None}

    def _describe(self, candidate: TokenLogprob) -> Json:
        data = self._vocabulary.bytes_of(candidate.token)
        token = data.decode(errors="replace")
        return {"token": token, "logprob": candidate.logprob, "bytes": list(data)}


class ToolChatFormat(ChatFormat):
    def __init__(self, vocabulary: Vocabulary, use: ToolOptions) -> None:
        super().__init__(vocabulary)
        self._readers: dict[Generation, ToolCallParser] = defaultdict(lambda: ToolCallParser(use))

    def whole(self, outputs: list[TokenOutput]) -> Json:
        text, calls, ending = self._read(outputs)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if calls:
            message |= {"content": text or None, "tool_calls": list(calls.values())}
        return {"message": message, **ending}

    def piece(self, output: TokenOutput) -> Json:
        text, calls, ending = self._read([output])
        delta: Json = {"content": text} if text else {}
        if calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        return {"delta": delta, **ending}

    def _read(self, outputs: list[TokenOutput]) -> tuple[str, dict[int, Json], Json]:
        """Their text, what they add to each call, and any change to the reason for ending."""
        last, calls = outputs[-1], dict[int, Json]()
        reader = self._readers[last.generation]
        pieces = reader.add(_text(outputs), is_last=bool(last.finish_reason))
        for piece in pieces:
            if isinstance(piece, ToolCallDelta):
                call = calls.setdefault(piece.number, {"function": {"arguments": ""}})
                call["function"]["arguments"] += piece.arguments
                if piece.name is not None:
                    call |= {"id": f"call_{os.urandom(12).hex()}", "type": "function"}
                    call["function"]["name"] = piece.name
        text = "".join(piece for piece in pieces if isinstance(piece, str))
        ends_in_calls = reader.calls and last.finish_reason == "stop" and last.stop_reason is None
        return text, calls, {"finish_reason": "tool_calls"} if ends_in_calls else {}


class CompletionFormat(Format):
    id_prefix = "cmpl"
    whole_object = piece_object = "text_completion"
    has_one_prompt = False

    def whole(self, outputs: list[TokenOutput]) -> Json:
        return {"text": _text(outputs)}

    def piece(self, output: TokenOutput) -> Json:
        return {"text": output.text}

    def logprobs(self, outputs: list[TokenOutput]) -> Json:
        positions = [output.logprobs for output in outputs if output.logprobs]
        return {
            "tokens": [self._name(position.chosen.token) for position in positions],
            "token_logprobs": [position.chosen.logprob for position in positions],
            "top_logprobs": [
                {self._name(each.token): each.logprob for each in (*position.top, position.chosen)}
                for position in positions
            ],
            "text_offset": [output.text_offset for output in outputs],
        }

    def _name(self, token: int) -> str:
        """Parts of characters are written out, as OpenAI does, so that they stay distinct."""
        data = self._vocabulary.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _text(outputs: list[TokenOutput]) -> str:
    return "".join(output.text for output in outputs)
