"""Keeps responses in the store, sealed under the deployment's secret, since they hold prompts."""

import base64
import contextlib
import hmac
import os
from collections.abc import Callable, Collection

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from warmroute_gateway.responses.store import (
    ENTRY_BYTES,
    ResponsePart,
    ResponseStore,
    StoredResponse,
    chain_keys,
)
from warmroute_gateway.state.store import Store, StoreError

_NONCE_BYTES, _NAME_BYTES = 12, 16


class SharedResponseStore(ResponseStore):
    """What is made while the store is down stays in this process."""

    def __init__(self, budget_bytes: Callable[[], float], store: Store, secret: str | None) -> None:
        super().__init__(budget_bytes)
        self._store, self._secret = store, (secret or "").encode()

    async def put(self, tenant: str | None, response: StoredResponse) -> None:
        if not await super().find(tenant, [response.id], "output"):
            with contextlib.suppress(StoreError):
                if self._store.is_up:
                    return await self._send(_Seal(self._secret, tenant), response)
        return await super().put(tenant, response)

    async def find(
        self, tenant: str | None, ids: Collection[str], part: ResponsePart
    ) -> list[StoredResponse]:
        found, seal = await super().find(tenant, ids, part), _Seal(self._secret, tenant)
        with contextlib.suppress(StoreError, InvalidTag):
            if self._store.is_up:
                asked = {"tenant": seal.shelf, "ids": [*map(seal.name_for, ids)], "part": part}
                for own, *last_first in await self._store.run("stored_responses", asked):
                    response = msgspec.msgpack.decode(seal.open(own), type=StoredResponse)
                    items = [*map(seal.open, reversed(last_first))]
                    found.append(msgspec.structs.replace(response, conversation=items))
        return found

    async def _send(self, seal: "_Seal", response: StoredResponse) -> None:
        keys = [each[:_NAME_BYTES].hex() for each in chain_keys(seal.root, response.conversation)]
        kept = {
            "body": seal.close(msgspec.msgpack.encode(response.only("body"))),
            "output": seal.close(msgspec.msgpack.encode(response.only("output"))),
            "items": [*map(seal.name_for, response.output)],
            "last": keys[-1] if keys else "",
        }
        links = [*zip(keys, map(seal.close, response.conversation), strict=True)]
        sizes = {"entry_bytes": ENTRY_BYTES, "budget_bytes": self.budget_bytes()}
        asked = {"tenant": seal.shelf, "id": seal.name_for(response.id), "response": kept}
        await self._store.run("stored_responses", asked | sizes | {"links": links})


class _Seal:
    """One tenant's keys."""

    def __init__(self, secret: bytes, tenant: str | None) -> None:
        def key(use: str) -> bytes:
            return hmac.digest(secret, msgspec.json.encode(["responses", use, tenant]), "sha256")

        self.root, self.shelf = key("names"), key("shelf")[:_NAME_BYTES].hex()
        self._cipher = AESGCM(key("cipher"))

    def name_for(self, identifier: str) -> str:
        return hmac.digest(self.root, identifier.encode(), "sha256")[:_NAME_BYTES].hex()

    def close(self, data: bytes) -> bytes:
        """JSON writes the result in base64."""
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, data, None)

    def open(self, text: bytes) -> bytes:
        sealed = base64.b64decode(text)
        return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
