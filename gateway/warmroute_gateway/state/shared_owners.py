"""Keeps in the store who owns each stored response, under a digest of its id."""

import asyncio
import contextlib
import hashlib
from collections import deque
from typing import NoReturn

import msgspec

from warmroute_gateway.catalog.model import MAX_RESPONSES
from warmroute_gateway.state.local import ResponseOwner
from warmroute_gateway.state.store import Store, StoreError

_MAX_UNSENT, _BATCH = 20_000, 500
_RETRY_S = 0.5


class SharedOwners:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsent: deque[tuple[str, str]] = deque(maxlen=_MAX_UNSENT)
        self._has_unsent = asyncio.Event()

    def remember(self, response_id: str, owner: ResponseOwner) -> None:
        self._unsent.append((_digest(response_id), msgspec.json.encode(owner).decode()))
        self._has_unsent.set()

    async def look_up(self, response_id: str) -> ResponseOwner | None:
        with contextlib.suppress(StoreError):
            argument = {"owners": [], "wanted": _digest(response_id)}
            if self._store.is_up and (found := await self._store.run("owners", argument)):
                return msgspec.json.decode(found, type=ResponseOwner)
        return None

    async def keep_sending(self) -> NoReturn:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            while self._unsent:
                if not (self._store.is_up and await self._send_some()):
                    await asyncio.sleep(_RETRY_S)

    async def _send_some(self) -> bool:
        owners = [self._unsent.popleft() for _ in range(min(_BATCH, len(self._unsent)))]
        try:
            await self._store.run("owners", {"owners": owners, "most": MAX_RESPONSES})
        except StoreError:
            self._unsent.extend(owners)
            return False
        return True


def _digest(response_id: str) -> str:
    """Whoever has an id can read that conversation from its engine."""
    return hashlib.sha256(response_id.encode()).hexdigest()[:32]
