"""One gateway's heartbeat to the store, and what comes back: the others, the leases, registers."""

import asyncio
import contextlib
import hmac
import logging
import secrets
from collections.abc import Mapping

import msgspec

from warmroute_core.errors import quote
from warmroute_gateway.state import remote_router
from warmroute_gateway.state.peers import Peer
from warmroute_gateway.state.registers import Registers, forget_before_ms
from warmroute_gateway.state.store import LEASE_S, Store, StoreError

log = logging.getLogger(__name__)

HEARTBEAT_S = 0.2
_SPREAD_S = 1.0


class Member(msgspec.Struct):
    """What a gateway tells the others of itself."""

    peer: Peer
    group: str
    """Only gateways of one group can route for each other."""
    revision: str = ""
    """Of the registers that it has applied."""
    draining: dict[str, int] = {}
    """Its requests in flight on each drained replica, by URL."""


class Membership:
    def __init__(self, own: Peer, secret: str | None, store: Store, registers: Registers) -> None:
        # Keys are seeded with the secret, so with two secrets they would never match.
        label = f"group {remote_router.VERSION}".encode()
        self.own = Member(own, hmac.digest((secret or "").encode(), label, "sha256")[:4].hex())
        self.others: list[Member] = []
        self.routers: dict[str, Peer] = {}
        """The holder of each lease, which may be this gateway."""
        self._store, self._registers = store, registers
        self._is_wanted, self._has_beaten = asyncio.Event(), asyncio.Event()

    async def beat(self, leases: Mapping[str, bool], lease_s: float = LEASE_S) -> bool:
        """`leases` says of each whether it is wanted. True if the store may lack our counts.

        Raises `StoreError`.
        """
        own = self.own
        beat = {
            "id": own.peer.id,
            "member": msgspec.json.encode(own).decode(),
            "lease_ms": int(1000 * lease_s),
            "leases": [{"name": f"{own.group}:{n}", "is_wanted": w} for n, w in leases.items()],
            "registers": self._registers.unsent(),
            "revision": own.revision,
            "next_revision": secrets.token_hex(8),
            "forget_before_ms": forget_before_ms(),
        }
        is_new, members, holders, revision, entries = await self._store.run("heartbeat", beat)
        try:
            self._take_members([msgspec.json.decode(each, type=Member) for each in members])
            if entries is not None:
                names = map(bytes.decode, entries[::2])
                self._registers.merge(dict(zip(names, entries[1::2], strict=True)))
        except ValueError as error:
            self._store.mark_down(f"it holds a value that no gateway wrote ({error})")
            raise StoreError from error
        by_id = {each.peer.id.encode(): each.peer for each in (own, *self.others)}
        self.routers = {n: by_id[id] for n, id in zip(leases, holders, strict=True) if id in by_id}
        if own.revision != revision.decode():
            own.revision = revision.decode()
            self.beat_soon()  # whoever made the change is waiting to hear that we have it
        was_up = self._store.is_up
        self._store.mark_up()
        beaten, self._has_beaten = self._has_beaten, asyncio.Event()
        beaten.set()
        return bool(is_new) or not was_up

    def beat_soon(self) -> None:
        self._is_wanted.set()

    async def until_due(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_S):
                await self._is_wanted.wait()
        self._is_wanted.clear()

    async def spread(self) -> None:
        """Wait until every gateway has our registers, or for a moment if some cannot be reached."""
        self.beat_soon()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SPREAD_S):
                while self._store.is_up and not (
                    self._registers.are_sent
                    and all(each.revision == self.own.revision for each in self.others)
                ):
                    await self._has_beaten.wait()

    def _take_members(self, members: list[Member]) -> None:
        known = {each.peer for each in self.others}
        self.others = [each for each in members if each.peer != self.own.peer]
        for member in self.others:
            if member.group != self.own.group and member.peer not in known:
                log.warning(
                    "The gateway at %s has another --secret or is of another release, so it and "
                    "this one route apart",
                    quote(member.peer.url),
                )
