"""One server under test: what it serves and accepts, and one timed request to it."""

import contextlib
import itertools
import re
import time
from typing import Any

import aiohttp
import msgspec

from warmroute_core.errors import StartupError
from warmroute_gateway.pipeline.apis import APIS
from warmroute_gateway.relay.scanner import AnswerScanner
from warmroute_gateway.relay.sse import EventSplitter
from warmroute_loadtest.figures import RequestResult
from warmroute_loadtest.traces.trace import ApiPath, Body

_ERROR_EVENT = re.compile(
    rb'^data: ?(\{"error": ?\{.*|\{.*"type": ?"(?:error|response\.failed)".*)', re.MULTILINE
)
_MAX_REASON_CHARS = 200


class RequestError(Exception):
    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(f"{status}: {reason}" if status else reason)
        self.status = status


class _ListedModel(msgspec.Struct):
    id: str
    parent: str | None = None
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[_ListedModel]


class ServerClient:
    def __init__(self, http: aiohttp.ClientSession, url: str, model: str | None) -> None:
        self.url = url
        self.path = ApiPath.COMPLETIONS
        """For made-up prompts. A chat template would add tokens that the trace does not have."""
        self.takes_extensions = True
        """Whether it accepts vLLM's `ignore_eos` and `cache_salt`."""
        self.max_model_len: int | None = None
        self.models: list[str] = []
        self._http, self._model = http, model or ""

    def model_for(self, name: str) -> str:
        return name if name in self.models else self._model

    def as_prompt(self, text: str) -> dict[str, Any]:
        chat = {"messages": [{"role": "user", "content": text}]}
        return chat if self.path == ApiPath.CHAT else {"prompt": text}

    async def list_models(self) -> None:
        """Raises `StartupError`, unless it was given a model and can do without."""
        try:
            async with self._http.get(self.url + "/v1/models") as response:
                page = await response.read()
            if response.status != 200:
                raise RequestError(_reason_in(page), response.status)
            listed = msgspec.json.decode(page, type=_ModelList).data
        except (aiohttp.ClientError, TimeoutError) as error:
            raise StartupError(f"Nothing answers at {self.url}: {_describe(error)}") from None
        except (RequestError, msgspec.DecodeError) as error:
            if self._model:
                return
            message = f"{self.url}/v1/models failed ({error}). Check --url, --api-key or --model."
            raise StartupError(message) from None
        self.models = [each.id for each in listed if each.parent or not self._model]
        if not (bases := [each for each in listed if self._model in ("", each.id)]):
            if not self._model:
                raise StartupError(f"{self.url} lists no models. Give --model.")
            return
        self._model, self.max_model_len = bases[0].id, bases[0].max_model_len

    async def try_prompt(self) -> None:
        """Find a form of request that it takes, which warms it up too. Raises `StartupError`."""
        failures = []
        for form in itertools.product((ApiPath.COMPLETIONS, ApiPath.CHAT), (True, False)):
            self.path, self.takes_extensions = form
            fields = {"model": self._model, "max_tokens": 1, "stream": True}
            fields |= {"ignore_eos": True} if self.takes_extensions else {}
            try:
                await self.ask(Body(self.path, fields | self.as_prompt("Hello")), None, 1)
                return
            except RequestError as error:
                failures.append(error)
        reason = next((each for each in failures if each.status != 404), failures[0])
        raise StartupError(f"{self.url} refuses a test request: {reason}")

    async def ask(self, body: Body, session: str | None, prompt_tokens: int) -> RequestResult:
        """Raises `RequestError`. `prompt_tokens` stands in if the answer has no usage."""
        headers = {"Content-Type": "application/json"}
        headers |= {"x-session-id": session} if session else {}
        data, times_s, splitter = msgspec.json.encode(body.fields), [], EventSplitter()
        scanner = AnswerScanner(
            lambda: times_s.append(time.perf_counter()), APIS[body.path].markers
        )
        start_s = time.perf_counter()
        try:
            async with self._http.post(self.url + body.path, data=data, headers=headers) as reply:
                if reply.status != 200:
                    raise RequestError(_reason_in(await reply.read()), reply.status)
                if reply.content_type != "text/event-stream":
                    raise RequestError(f"The answer is {reply.content_type}, and not a stream")
                async for received in reply.content.iter_any():
                    if error := _ERROR_EVENT.search(events := splitter.feed(received)):
                        raise RequestError(f"The stream failed: {_reason_in(error[1])}")
                    if b"data:" in events:  # and not just a comment that keeps it open
                        scanner.see_events(events)
        except (aiohttp.ClientError, TimeoutError) as failure:
            raise RequestError(_describe(failure)) from None
        times_s.append(time.perf_counter())
        scanner.flush(splitter.unfinished)
        if scanner.is_opening or scanner.is_cut_short(splitter.unfinished):
            raise RequestError("The stream was cut short")
        spans_s = times_s[0] - start_s, times_s[-1] - start_s
        if usage := scanner.usage:
            counts = usage.prompt_tokens or prompt_tokens, usage.cached_tokens, usage.output_tokens
            return RequestResult(*counts, *spans_s)
        return RequestResult(prompt_tokens, None, scanner.events - scanner.saw_end(), *spans_s)


def _reason_in(page: bytes) -> str:
    reason = page.decode(errors="replace")
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        found = msgspec.json.decode(page)
        found = found.get("response", found)
        reason = str(found.get("error", found)["message"])
    return " ".join(reason.split())[:_MAX_REASON_CHARS]


def _describe(error: Exception) -> str:
    return "No answer within --timeout" if isinstance(error, TimeoutError) else str(error)
