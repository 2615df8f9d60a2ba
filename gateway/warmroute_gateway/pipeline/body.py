"""A request's body: parsed to be read, and kept as bytes to be sent on."""

from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

from warmroute_core.bodies import Json, NotTextError, parse_if_light
from warmroute_core.errors import ApiError
from warmroute_core.overload.manager import Allowance
from warmroute_gateway.engines.registry import DIALECTS
from warmroute_gateway.prompts.abridge import abridge
from warmroute_gateway.prompts.edit import may_repeat_a_name, with_fields, with_new_fields

Pieces = list[bytes | memoryview]
_T = TypeVar("_T")

_COPIED_BYTES = 2**18
"""New fields are added to a larger body with no copy."""
_CHECKED_NAMES = frozenset(
    {
        "model",
        "cache_salt",
        "previous_response_id",
        "store",
        "service_tier",
        "stream",
        "kv_cache_report_mode",
    }.union(
        *(name.split(".") for each in DIALECTS.values() for name in each.steering_fields),
        (each.namespace_field for each in DIALECTS.values() if each.namespace_field),
    )
)
"""No client may hide these from the gateway behind a heap of others."""


class ParsedBody(NamedTuple):
    fields: Json | None
    """None for a body that we cannot parse and an engine may. It goes on as it is."""
    unread_bytes: int = 0
    """Of its prompt, if that has been abridged."""


class RequestBody:
    """The one owner of its bytes, so that they go when the request ends, whatever refers to it."""

    def __init__(self, raw: bytes, allowance: Allowance, *, is_opaque: bool) -> None:
        """`is_opaque` says that its headers are not those of plain JSON."""
        self.raw, self.size, self.allowance = raw, len(raw), allowance
        self.held_bytes = self.size
        """With those of any body that it was derived from."""
        self.is_light = True
        self._derived: tuple[RequestBody, ...] = ()
        self._is_opaque = is_opaque
        self._names: Collection[str] = ()
        """Of all its fields, if it is large and they are known."""

    async def parse(self, *, is_tenants: bool) -> ParsedBody:
        """A tenant's must be JSON: else its rights could not be checked, nor its salt put in."""
        self.is_light = await self.allowance.prepare_to_parse(self.raw)
        try:
            if self.is_light and (fields := parse_if_light(self.raw)) is not None:
                unread_bytes, has_all_names = 0, True
            else:
                self.is_light = False
                abridged = await self.allowance.in_subprocess(abridge, self.raw, _CHECKED_NAMES)
                fields, unread_bytes, has_all_names = abridged
        except ApiError as error:
            may_be_valid = self._is_opaque or isinstance(error, NotTextError)
            if is_tenants or error.status != 400 or not may_be_valid:
                raise
            return ParsedBody(None)
        if self.size > _COPIED_BYTES and has_all_names and len(fields) < 256:
            # Rights are checked on the last of two fields, so the first must not go on.
            must_rewrite = is_tenants and self.is_light and may_repeat_a_name(self.raw)
            self._names = () if must_rewrite else set(fields)
        return ParsedBody(fields, unread_bytes)

    async def to_send(self, overrides: Json) -> Pieces:
        if not overrides:
            return [self.raw]
        are_new = self._names and overrides.keys().isdisjoint(self._names)
        if are_new and (pieces := with_new_fields(self.raw, overrides)):
            return pieces
        edited = await self.run(with_fields, overrides)
        self.allowance.hold(self.held_bytes + len(edited))
        return [edited]

    async def run(self, function: Callable[..., _T], *arguments: object) -> _T:
        """Call it with these bytes, in a subprocess if they are heavy."""
        if self.is_light:
            return function(self.raw, *arguments)
        return await self.allowance.in_subprocess(function, self.raw, *arguments)

    def derive(self, raw: bytes) -> "RequestBody":
        """The same request in another form, which is released with this one."""
        derived = RequestBody(raw, self.allowance, is_opaque=False)
        derived.is_light, derived.held_bytes = self.is_light, self.held_bytes + len(raw)
        self._derived += (derived,)
        return derived

    def release(self) -> None:
        self.raw = b""
        for each in self._derived:
            each.release()
