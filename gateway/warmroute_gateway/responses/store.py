"""Stored responses, within a budget of bytes that tenants share fairly.

Most clients send a conversation whole with each turn. So its items are kept as a hash chain, as a
prompt's blocks are, and each is stored once however many responses go on from it.
`state/stored_responses.lua` does the same in the shared store.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

import msgspec

ENTRY_BYTES = 300
"""What a response, an item or an item's id takes beside its own bytes."""

ResponsePart = Literal["body", "output", "conversation"]


class StoredResponse(msgspec.Struct, frozen=True, omit_defaults=True):
    """Storing one replaces any with its id, which is how one is deleted."""

    id: str
    is_deleted: bool = False
    body: bytes = b""
    output: dict[str, bytes] = {}
    """Its own items, by id."""
    conversation: list[bytes] = []
    """Every item up to its last. Empty if some are not known."""

    def only(self, part: ResponsePart) -> "StoredResponse":
        return StoredResponse(self.id, self.is_deleted, **{part: getattr(self, part)})


class ResponseStore:
    """In this process. Its subclasses keep them in another."""

    def __init__(self, budget_bytes: Callable[[], float]) -> None:
        self.budget_bytes = budget_bytes
        self._shelves: dict[str | None, _TenantResponses] = {}

    async def put(self, tenant: str | None, response: StoredResponse) -> None:
        """To make room, the tenant with the most loses what it used longest ago."""
        shelves = self._shelves
        shelves.setdefault(tenant, _TenantResponses()).add(response)
        excess = sum(each.size_bytes for each in shelves.values()) - self.budget_bytes()
        while excess > 0:
            fullest = max(shelves.values(), key=lambda each: each.size_bytes)
            excess -= fullest.remove_oldest()

    async def find(
        self, tenant: str | None, ids: Collection[str], part: ResponsePart
    ) -> list[StoredResponse]:
        """That part of each response which has one of these ids, or has an item that does."""
        shelf = self._shelves.get(tenant)
        return shelf.find(ids, part) if shelf else []


def chain_keys(root: bytes, items: list[bytes]) -> list[bytes]:
    """Each stands for an item and all before it."""
    return [root := hashlib.sha256(root + item).digest() for item in items]


@dataclass(slots=True)
class _ItemLink:
    item: bytes
    parent: bytes | None
    users: int = 1
    """The links and the responses that follow it directly."""


class _TenantResponses:
    """One tenant's."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._responses: OrderedDict[str, tuple[StoredResponse, bytes | None]] = OrderedDict()
        """Each with the key of its last link in place of its conversation. The oldest is first."""
        self._by_item: dict[str, str] = {}
        self._links: dict[bytes, _ItemLink] = {}

    def add(self, response: StoredResponse) -> None:
        if response.id in self._responses:
            self._remove(response.id)
        keys: list[bytes | None] = [None, *chain_keys(b"", response.conversation)]
        at = len(response.conversation)
        while (key := keys[at]) and key not in self._links:
            at -= 1
            self._links[key] = _ItemLink(item := response.conversation[at], keys[at])
            self.size_bytes += ENTRY_BYTES + len(item)
        if key:
            self._links[key].users += 1
        self._responses[response.id] = msgspec.structs.replace(response, conversation=[]), keys[-1]
        self._by_item |= dict.fromkeys(response.output, response.id)
        self.size_bytes += _size_of(response)

    def find(self, ids: Collection[str], part: ResponsePart) -> list[StoredResponse]:
        found = []
        for each in self._responses.keys() & {self._by_item.get(each, each) for each in ids}:
            self._responses.move_to_end(each)
            response, key = self._responses[each]
            found.append(only := response.only(part))
            if part == "conversation":
                found[-1] = msgspec.structs.replace(only, conversation=self._items_up_to(key))
        return found

    def remove_oldest(self) -> int:
        """Gives the bytes that are freed."""
        before = self.size_bytes
        self._remove(next(iter(self._responses)))
        return before - self.size_bytes

    def _items_up_to(self, key: bytes | None) -> list[bytes]:
        items = []
        while key:
            items.append(self._links[key].item)
            key = self._links[key].parent
        return items[::-1]

    def _remove(self, response_id: str) -> None:
        response, key = self._responses.pop(response_id)
        self.size_bytes -= _size_of(response)
        for item_id in response.output:
            if self._by_item.get(item_id) == response_id:
                del self._by_item[item_id]
        while key:
            link = self._links[key]
            link.users -= 1
            if link.users:
                break
            del self._links[key]
            self.size_bytes -= ENTRY_BYTES + len(link.item)
            key = link.parent


def _size_of(response: StoredResponse) -> int:
    items = sum(ENTRY_BYTES + len(each) for each in response.output.values())
    return ENTRY_BYTES + len(response.body) + items
