"""A request to `/v1/responses`: its stored history, its form for each engine, and what is kept.

An engine that has the route gets it there, and any other gets a chat. `previous_response_id` stays
in the request only for a replica that holds that response itself.
"""

import contextlib

import msgspec

from warmroute_core.bodies import LIGHT_BYTES, MAX_BODY_BYTES, Json, parse_object
from warmroute_core.errors import ApiError, quote
from warmroute_gateway.catalog.catalog import Resolved
from warmroute_gateway.catalog.model import ServedModel
from warmroute_gateway.engines.dialect import Dialect
from warmroute_gateway.pipeline.body import ParsedBody, RequestBody
from warmroute_gateway.responses import as_chat
from warmroute_gateway.responses.items import input_items, referenced_id, written_out
from warmroute_gateway.responses.store import ResponsePart, StoredResponse
from warmroute_gateway.responses.writer import ResponseWriter
from warmroute_gateway.state.local import State

MAX_REFERENCES = 10_000
_LONGEST_ID = 256


class _FinalResponse(msgspec.Struct):
    id: str
    output: list[Json]
    status: str = "completed"


class Turn:
    def __init__(self, body: RequestBody, tenant: str | None, state: State) -> None:
        self.previous_id: str | None = None
        self.has_history = True
        """Whether the gateway knows all that came before."""
        self.holder: str | None = None
        """The endpoint that is to go on from its own copy of the previous response."""
        self.unable_engines: set[str] = set()
        self.writer: ResponseWriter | None = None
        """If some engine is to get it as a chat."""
        self.is_stored = self._has_references = False
        self._given = self._whole = self._chat = body
        self._translated_engines: set[str] = set()
        self._tenant, self._state = tenant, state

    @property
    def held_bytes(self) -> int:
        return max(self._whole.held_bytes, self._chat.held_bytes)

    @property
    def hides_previous(self) -> bool:
        """Whether the engine does not see the `previous_response_id`, and so cannot repeat it."""
        return bool(self.previous_id and not self.holder and self.has_history)

    def is_translated_for(self, engine: str) -> bool:
        return engine in self._translated_engines

    def body_for(self, engine: str) -> RequestBody:
        if self.is_translated_for(engine):
            return self._chat
        return self._given if self.holder and self.has_history else self._whole

    async def recall(self, parsed: ParsedBody) -> ParsedBody:
        """Gives the request with all its stored items written out."""
        body, history = parsed.fields or {}, None
        if not isinstance(body.get("store"), bool | None):
            raise ApiError("`store` must be true or false.", "store")
        self.is_stored = body.get("store") is not False and bool(
            self._state.responses.budget_bytes()
        )
        if previous := body.get("previous_response_id"):
            self.previous_id = str(previous)
            history = await self._history(self.previous_id)
        self.has_history = (history is not None or not previous) and not body.get("conversation")
        given = body.get("input")
        ids = [*filter(None, map(referenced_id, given))] if isinstance(given, list) else []
        self._has_references = bool(ids)
        if history is None and not ids:
            return parsed
        referenced = await self._referenced(ids)
        size = sum(map(len, history or ())) + sum(len(referenced[each]) for each in ids)
        if self._given.size + size > MAX_BODY_BYTES:
            message = f"With its stored items, this request is over {MAX_BODY_BYTES >> 20} MiB."
            raise ApiError(message, "input", status=413)
        await self._given.allowance.reserve(2 * self._given.size + size)
        self._whole = self._given.derive(await self._given.run(written_out, history, referenced))
        return await self._whole.parse(is_tenants=True)

    async def suit(
        self, choice: Resolved, body: Json, *, may_pin: bool, is_batch: bool
    ) -> Json | None:
        """Make what that model's engines need. Gives the chat, if that is what they all get."""
        model = choice.model
        if self.previous_id:
            self.holder = self._holder_in(model, may_pin=may_pin)
        lacking = {each.name for each in model.dialects if not model.has_responses_route(each)}
        wanting = lacking | {each.name for each in model.dialects if not each.can_respond(body)}
        if not wanting:
            return None
        try:
            chat = await self._translate(body, choice.name, "flex" if is_batch else "default")
        except ApiError:
            if len(lacking) == len(model.dialects):
                raise
            self.unable_engines = lacking
            return None
        self._translated_engines = wanting
        return chat if chat and len(wanting) == len(model.dialects) else None

    async def keep(self, response: bytes, dialect: Dialect) -> None:
        """Call before the client has all of it, so that its next request finds it anywhere."""
        store = self._state.responses
        if not (self.is_stored and (stored := self._to_store(response, store.budget_bytes()))):
            return
        if not dialect.has_unique_response_ids and not self.is_translated_for(dialect.name):
            # Nobody could tell which of two is meant, and a wrong guess shows another's chat.
            for namesake in await self._find([stored.id, *stored.output], "output"):
                await store.put(self._tenant, StoredResponse(namesake.id, is_deleted=True))
                stored = StoredResponse(stored.id, is_deleted=True)
        await store.put(self._tenant, stored)

    async def _history(self, response_id: str) -> list[bytes] | None:
        found = await self._find([response_id], "conversation")
        stored = next((each for each in found if each.id == response_id), None)
        if stored and stored.is_deleted:
            raise unknown_response(response_id, "previous_response_id")
        if stored and stored.conversation:
            return stored.conversation
        await self._state.recall_response(response_id)
        return None

    async def _referenced(self, ids: list[str]) -> dict[str, bytes]:
        if len(ids) > MAX_REFERENCES:
            raise ApiError(f"`input` has over {MAX_REFERENCES:,} item references.", "input")
        found = await self._find(ids, "output") if ids else []
        items = {name: item for each in found for name, item in each.output.items()}
        if missing := next((each for each in ids if each not in items), None):
            raise ApiError(
                f"The item {quote(missing)} is not stored, or is no longer. Send it whole, as "
                "clients do when `store` is false.",
                "input",
                status=404,
            )
        return items

    async def _find(self, ids: list[str], part: ResponsePart) -> list[StoredResponse]:
        short_ids = {each for each in ids if len(each) <= _LONGEST_ID}
        return await self._state.responses.find(self._tenant, short_ids, part)

    def _holder_in(self, model: ServedModel, *, may_pin: bool) -> str | None:
        """An engine would give anyone any conversation, so a tenant gets only its own."""
        holder, owner = model.responses.get(self.previous_id or "", (None, None))
        is_own = self._tenant is None or owner == self._tenant
        if self.hides_previous:
            is_kept = (
                may_pin and is_own and not self._has_references and model.keeps_responses(holder)
            )
            return holder if is_kept else None
        if not is_own:
            raise unknown_response(self.previous_id, "previous_response_id")
        return holder

    async def _translate(self, body: Json, model: str, service_tier: str) -> Json:
        """Gives the chat, unless it is heavy."""
        if body.get("previous_response_id"):
            raise unknown_response(self.previous_id, "previous_response_id")
        if self._whole.is_light:
            translation = as_chat.translate(body)
            raw = msgspec.json.encode(translation.chat)
        else:
            raw, translation = await self._whole.run(as_chat.translate_heavy)
        self._chat = self._whole.derive(raw)
        own = {"model": model, "previous_response_id": self.previous_id, "store": self.is_stored}
        own["service_tier"] = service_tier
        self.writer = ResponseWriter(translation.repeated | own, translation.tools)
        return translation.chat

    def _to_store(self, body: bytes, budget_bytes: float) -> StoredResponse | None:
        """None for what is not a finished response, or is too large."""
        if len(body) > min(LIGHT_BYTES, budget_bytes / 2):
            return None
        try:
            response = msgspec.json.decode(body, type=_FinalResponse)
        except (ValueError, RecursionError):
            return None
        if response.status not in ("completed", "incomplete"):
            return None
        encoded, conversation = [*map(msgspec.json.encode, response.output)], []
        if self.has_history and self._whole.is_light and self._whole.size < budget_bytes / 2:
            with contextlib.suppress(ApiError):  # an engine may take an `input` that we cannot
                asked = input_items(parse_object(self._whole.raw))
                conversation = [*map(msgspec.json.encode, asked), *encoded]
        ids = [each.get("id") for each in response.output]
        output = {name: each for name, each in zip(ids, encoded, strict=True) if type(name) is str}
        return StoredResponse(response.id, False, body, output, conversation)


def unknown_response(response_id: str | None, param: str | None = None) -> ApiError:
    return ApiError(
        f"This gateway knows of no response of yours with the id {quote(response_id)}. It may have "
        "been deleted, made with `store` false, too large to store, or pushed out by newer ones.",
        param,
        status=404,
    )
