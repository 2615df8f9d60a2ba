"""How a gateway tells one of our replicas to take blocks from another. No client can do that."""

import hmac
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

import msgspec

PEER_HEADERS = tuple(f"x-warmroute-peer{end}" for end in ("", "-proof", "-hit", "-tokens"))
_URL, _PROOF, _HIT, _TOKENS = PEER_HEADERS
IMPORT_PATH, HAND_ON_PATH = "/v1/kv_import", "/v1/kv_hand_on"
MAX_RECEIVERS = 8

Selection = Literal["share", "hottest"]
"""One receiver's share of all that a replica has, or the prefixes that are hit most there."""


class NamedPeer(NamedTuple):
    url: str
    hit_tokens: int | None = None
    """If it has just computed the prompt: how much of that was a hit. The rest counts as none."""
    tokens: int | None = None
    """How much of the prompt it is thought to have, if not all."""

    def headers(self, secret: str | None) -> dict[str, str]:
        counts = {_HIT: self.hit_tokens, _TOKENS: self.tokens}
        known = {name: str(count) for name, count in counts.items() if count is not None}
        return {_URL: self.url, _PROOF: _proof(self.url, secret)} | known


class ImportOrder(msgspec.Struct):
    """To a replica, with the headers that name its peer."""

    selection: Selection
    timeout_s: Annotated[float, msgspec.Meta(gt=0, le=3600)]
    place: Annotated[int, msgspec.Meta(ge=0, lt=MAX_RECEIVERS)] = 0
    count: Annotated[int, msgspec.Meta(ge=1, le=MAX_RECEIVERS)] = 1
    """Which of how many receivers it is. For `hottest`, how many peers it asks."""


class HandOnNews(msgspec.Struct):
    """To a replica that is stopping, which stays for as long as it hears that."""

    is_over: bool


def named_peer(headers: Mapping[str, str], secret: str | None) -> NamedPeer | None:
    """None unless they name one, with proof of any `secret`."""
    if not (url := headers.get(_URL)):
        return None
    given = headers.get(_PROOF, "").encode(errors="replace")
    if secret and not hmac.compare_digest(given, _proof(url, secret).encode()):
        return None
    counts = (headers.get(name, "")[:12] for name in (_HIT, _TOKENS))
    return NamedPeer(url, *(int(each) if each.isdecimal() else None for each in counts))


def _proof(url: str, secret: str | None) -> str:
    return hmac.digest(
        (secret or "").encode(), f"peer {url}".encode(errors="replace"), "sha256"
    ).hex()
