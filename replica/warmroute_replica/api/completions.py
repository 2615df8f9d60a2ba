"""OpenAI's Completions API."""

from collections.abc import Iterable
from typing import Any

from warmroute_core.bodies import Json, read_fields
from warmroute_core.errors import ApiError
from warmroute_replica.api.fields import CompletionFields
from warmroute_replica.api.known_fields import COMPLETION_FIELDS
from warmroute_replica.api.openai import OpenAIResponder, encode_items
from warmroute_replica.api.processor import DecodedRequest, InputProcessor, cannot_resume
from warmroute_replica.api.responder import Delta
from warmroute_replica.engine.generation import EngineRequest, Generation, TokenOutput
from warmroute_replica.model.logprobs import Logprobs
from warmroute_replica.output.detokenizer import Detokenizer

MAX_SEQUENCES = 1024
"""In one request: its prompts times `n`."""


def decode(body: Json, processor: InputProcessor) -> DecodedRequest:
    fields = read_fields(body, CompletionFields)
    adapter = processor.resolve(fields)
    processor.field_checker.check(body, COMPLETION_FIELDS)
    fields.max_tokens = fields.max_completion_tokens or fields.max_tokens
    if fields.max_tokens == 0 and not fields.echo:
        raise ApiError("`max_tokens` is 0. Send 1 or more, or set `echo`.", "max_tokens")
    if fields.echo and fields.logprobs is not None and fields.stream and fields.n > 1:
        raise ApiError("`echo` with `logprobs` can be streamed only if `n` is 1.", "echo")
    prompts = _each_prompt(fields.prompt)
    if len(prompts) * fields.n > MAX_SEQUENCES:
        raise ApiError(
            f"{len(prompts)} prompts with `n` = {fields.n} are over the limit of "
            f"{MAX_SEQUENCES} answers to one request.",
            "prompt",
        )
    if fields.warmroute_resume and len(prompts) > 1:
        raise cannot_resume()
    return fields, processor.for_prompts(fields, prompts, adapter)


def _each_prompt(prompt: str | list[Any]) -> list[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if len(kinds) > 1:
        raise ApiError(
            "`prompt` mixes shapes. Send a string, strings, token ids or lists of token ids.",
            "prompt",
        )
    return [prompt] if kinds <= {int} else prompt


class CompletionResponder(OpenAIResponder):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    has_one_prompt = False
    _echoed: tuple[Generation, Json] | None = None
    """The latest prompt's part of `logprobs`, encoded once for all its choices."""

    def _parse(self, outputs: list[TokenOutput]) -> Delta:
        if self._fields.max_tokens != 0:
            return super()._parse(outputs)
        # The engine has made one token, since that is how a prompt gets computed.
        return Delta([outputs[0]._replace(finish_reason="length", stop_reason=None)], [""], False)

    def _sent(self, delta: Delta) -> list[TokenOutput]:
        return delta.outputs if self._fields.max_tokens != 0 else []

    def _content(self, delta: Delta) -> Json:
        [text] = delta.pieces  # with no tools, nothing divides it
        return {"text": f"{self._echo(delta)}{text}"}

    def _logprobs(self, delta: Delta) -> Json:
        generation, outputs = delta.outputs[0].generation, self._sent(delta)
        echo_chars = len(generation.request.echo)
        answer = self._columns(
            [output.token for output in outputs],
            [output.logprobs for output in outputs],
            [echo_chars + output.text_offset for output in outputs],
        )
        if not (self._fields.echo and self._is_first(delta)):
            return answer
        first = self._first_choice(generation)
        if not self._echoed or self._echoed[0] is not first:
            positions, offsets = [None, *first.prompt_logprobs], self._prompt_offsets(first.request)
            self._echoed = first, self._columns(first.request.prompt, positions, offsets)
        return {name: column + answer[name] for name, column in self._echoed[1].items()}

    def _columns(
        self, tokens: list[int], positions: list[Logprobs | None], offsets: list[int]
    ) -> Json:
        columns: dict[str, Iterable[object]] = {
            "tokens": map(self._name, tokens),
            "token_logprobs": (each.chosen.logprob if each else None for each in positions),
            "top_logprobs": (self._likeliest(each) if each else None for each in positions),
            "text_offset": offsets,
        }
        return {name: [encode_items(each)] if tokens else [] for name, each in columns.items()}

    def _likeliest(self, position: Logprobs) -> dict[str, float]:
        return {self._name(each.token): each.logprob for each in (*position.top, position.chosen)}

    def _prompt_offsets(self, request: EngineRequest) -> list[int]:
        """A token that the tokenizer added, such as BOS, has no text in the echo."""
        vocabulary, offsets, at = self._engine.vocabulary, [], 0
        detokenizer = Detokenizer(vocabulary, opens_text=True, skip_special_tokens=False)
        for token in request.prompt:
            offsets.append(at)
            text = detokenizer.add(token)
            if not at and not request.echo.startswith(text):
                text = text.lstrip() if request.echo.startswith(text.lstrip()) else ""
            at = min(at + len(text), len(request.echo))
        return offsets

    def _name(self, token: int) -> str:
        """Parts of characters are written out, as OpenAI does, so that they stay distinct."""
        data = self._engine.vocabulary.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
