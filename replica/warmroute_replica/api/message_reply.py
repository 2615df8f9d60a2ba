"""Sends one answer as Anthropic's Messages API does, whole or as a stream."""

import os
from collections.abc import AsyncIterable, Iterator

import msgspec
from aiohttp import web

from warmroute_core.bodies import Json
from warmroute_core.errors import ApiError
from warmroute_replica.api.messages import TTLS_S
from warmroute_replica.api.reply import open_stream, whole_response
from warmroute_replica.engine.generation import Generation, TokenOutput
from warmroute_replica.output.tool_formats import ToolOptions
from warmroute_replica.output.tool_parser import ToolCallDelta, ToolCallParser

_arguments_decoder = msgspec.json.Decoder(Json)


class MessageReply:
    """Builds the whole message and its stream's events together, so that the two agree."""

    def __init__(
        self,
        model: str,
        generation: Generation,
        use: ToolOptions | None,
        block_size: int,
        max_tokens: int | None,
    ) -> None:
        self._generation, self._block_size = generation, block_size
        self._max_tokens = max_tokens
        self._reader = ToolCallParser(use) if use else None
        self._blocks: list[Json] = []
        self._texts: list[str] = []
        """Of the text block that is open."""
        self._call: list[ToolCallDelta] = []
        self._output_tokens = 0
        self._message: Json = {
            "id": f"msg_{os.urandom(16).hex()}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    async def send_whole(self, outputs: AsyncIterable[TokenOutput]) -> web.Response:
        async for output in outputs:
            list(self._take(output))
        return whole_response(self._message | {"usage": self._usage()})

    async def stream(
        self, request: web.Request, outputs: AsyncIterable[TokenOutput]
    ) -> web.StreamResponse:
        response = await open_stream(request)
        try:
            async for output in outputs:
                events = b"".join(map(_event, self._take(output)))
                await response.write(events or _event({"type": "ping"}))
        except ApiError as error:
            await response.write(error.named_event())
        await response.write_eof()
        return response

    def _take(self, output: TokenOutput) -> Iterator[Json]:
        """Nothing is sent before the first token, so a gateway can take any byte for it."""
        self._output_tokens += 1
        if self._output_tokens == 1:
            yield {"type": "message_start", "message": self._message | {"usage": self._usage()}}
        is_last, reader = bool(output.finish_reason), self._reader
        for piece in reader.add(output.text, is_last=is_last) if reader else [output.text]:
            yield from self._add_text(piece) if isinstance(piece, str) else self._add_call(piece)
        if is_last:
            yield from self._close_text()
            ending = {"stop_reason": self._stop_reason(output), "stop_sequence": output.stop_reason}
            self._message |= ending
            yield {"type": "message_delta", "delta": ending, "usage": self._usage()}
            yield {"type": "message_stop"}

    def _add_text(self, text: str) -> Iterator[Json]:
        if text:
            if not self._texts:
                yield self._about_block("start", content_block={"type": "text", "text": ""})
            self._texts.append(text)
            yield self._about_block("delta", delta={"type": "text_delta", "text": text})

    def _close_text(self) -> Iterator[Json]:
        if self._texts:
            yield self._about_block("stop")
            self._blocks.append({"type": "text", "text": "".join(self._texts)})
            self._texts = []

    def _add_call(self, piece: ToolCallDelta) -> Iterator[Json]:
        """A call is sent once it is whole, since its `input` has to be an object."""
        self._call.append(piece)
        if not piece.is_last:
            return
        name, text = self._call[0].name, "".join(each.arguments for each in self._call)
        self._call = []
        try:
            arguments = _arguments_decoder.decode(text)
        except (ValueError, RecursionError):
            yield from self._add_text(f'{{"name": "{name}", "arguments": {text}')
            return
        yield from self._close_text()
        block = {"type": "tool_use", "id": f"toolu_{os.urandom(12).hex()}", "name": name}
        yield self._about_block("start", content_block=block | {"input": {}})
        yield self._about_block("delta", delta={"type": "input_json_delta", "partial_json": text})
        yield self._about_block("stop")
        self._blocks.append(block | {"input": arguments})

    def _about_block(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks), **fields}

    def _stop_reason(self, last: TokenOutput) -> str:
        if last.finish_reason == "length":
            is_as_asked = self._output_tokens == self._max_tokens
            return "max_tokens" if is_as_asked else "model_context_window_exceeded"
        if last.stop_reason is not None:
            return "stop_sequence"
        has_call = any(block["type"] == "tool_use" for block in self._blocks)
        return "tool_use" if has_call else "end_turn"

    def _usage(self) -> Json:
        """What counts as written is what lies before a breakpoint, and a repeat would read."""
        sequence, size = self._generation.sequence, self._block_size
        read = sequence.cached_tokens or 0

        def written(least_ttl_s: float) -> int:
            ends = [lease.tokens for lease in sequence.table.leases if lease.ttl_s >= least_ttl_s]
            end = min(max(ends, default=0), sequence.prompt_tokens - 1)
            return max(0, end // size * size - read)

        return {
            "input_tokens": sequence.prompt_tokens - read - written(0),
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written(0),
            "cache_creation": {
                "ephemeral_5m_input_tokens": written(0) - written(TTLS_S["1h"]),
                "ephemeral_1h_input_tokens": written(TTLS_S["1h"]),
            },
            "output_tokens": self._output_tokens,
        }


def _event(body: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (body["type"].encode(), msgspec.json.encode(body))
