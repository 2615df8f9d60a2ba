"""OpenAI's Completions API."""

from typing import Any

from warmroute_core.bodies import Json, read_fields
from warmroute_core.errors import ApiError
from warmroute_replica.api.fields import CompletionFields, refuse_others
from warmroute_replica.api.openai import OpenAIResponder
from warmroute_replica.api.processor import DecodedRequest, InputProcessor, cannot_resume
from warmroute_replica.api.responder import Delta
from warmroute_replica.engine.generation import TokenOutput

MAX_SEQUENCES = 1024
"""In one request: its prompts times `n`."""


def decode(body: Json, processor: InputProcessor) -> DecodedRequest:
    fields = read_fields(body, CompletionFields)
    adapter = processor.resolve(fields)
    refuse_others(body, CompletionFields)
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

    def _content(self, delta: Delta) -> Json:
        [text] = delta.pieces  # with no tools, nothing divides it
        return {"text": text}

    def _logprobs(self, outputs: list[TokenOutput]) -> Json:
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
        data = self._engine.vocabulary.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
