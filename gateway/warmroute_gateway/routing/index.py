"""What one endpoint has cached, from three sources: its events, our requests, and its answers."""

from warmroute_core.chain import HashChain
from warmroute_core.events import LOWER_TIERS, BlockRemoved, BlockStored, KVEvent, Tier
from warmroute_gateway.routing.announced import AnnouncedBlocks, NewKeys
from warmroute_gateway.routing.directory import Directory, DirectoryEntry
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.radix_tree import RadixNode, RadixTree, prefix_length
from warmroute_gateway.routing.tier_speed import TokensByTier

UNKNOWN_CAPACITY_TOKENS = 1_000_000
_EVENT_LAG_S = 1.0
"""How long after a request has ended its blocks may still be announced."""
_SILENT_REQUESTS = 5
"""After so many whose blocks were never announced, the events are no longer relied on."""
_SHRINK, _REGROW, _MIN_SHARE = 0.8, 1.02, 0.1
_MAX_ANNOUNCED_SHARE = 4
_MAX_LOWER_SHARE, _LEAST_LOWER_TOKENS = 16, 4_000_000
"""What is remembered of a lower tier, whose size is not known and whose removals may go unsaid."""


class PrefixIndex:
    def __init__(self, model: str, chain: HashChain) -> None:
        self.block_size = self.engine_block_size = chain.block_size
        self.capacity_tokens = UNKNOWN_CAPACITY_TOKENS
        self.caches_prefixes = True
        self.is_subscribed = False
        self.saw_every_event = True
        """False after joining late, until the cache is next emptied."""
        self.events_name_scopes = True
        self.entry = DirectoryEntry()
        self.announced = AnnouncedBlocks(model, chain, self.entry)
        self.reads_tier: dict[Tier, bool] = {}
        """The lower tiers that the replica says it has, and whether each beats computing."""
        self.tree = RadixTree(self.entry)
        self.usable_share = 1.0
        """Of its capacity, going by the hits that it reports."""
        self.wipes = 0
        """How often its whole cache has gone."""
        self._caches_answers = False
        """Whether it has reported hits that reach past the prompts that we sent it."""
        self._unconfirmed: dict[RadixNode, float] = {}
        self._silent_requests = self._shortfalls = 0

    @property
    def trusts_events(self) -> bool:
        return (
            self.is_subscribed and self.saw_every_event and self._silent_requests < _SILENT_REQUESTS
        )

    def list_in(self, directory: Directory, number: int) -> None:
        """Keep it informed, from now until `unlist`."""
        self.entry.directory, self.entry.number = directory, number
        self.entry.add([*self.tree.nodes, *self.announced.keys()])

    def unlist(self) -> None:
        self.entry.remove([*self.tree.nodes, *self.announced.keys()])
        self.entry.directory = None

    def cached_tokens(self, prompt: Prompt, now_s: float) -> int:
        """What the replica would report for this prompt, once earlier ones are computed."""
        if not self.caches_prefixes:
            return 0
        blocks = self._expected_pool_blocks(prompt, now_s)
        if self.announced.lower:
            blocks = max(self._lower_ends(prompt.keys, blocks).values(), default=blocks)
        if not blocks:
            return 0
        tokens = blocks * self.block_size
        if self._caches_answers and not self.trusts_events:
            tokens = max(tokens, self._through_answer(prompt, prompt.keys[blocks - 1]))
        tokens = min(tokens, prompt.length - 1)
        return tokens - tokens % self.engine_block_size

    def copied_tokens(self, prompt: Prompt, cached_tokens: int, now_s: float) -> TokensByTier:
        """The parts of its hit that would come from below the pool."""
        copied: TokensByTier = {}
        if cached_tokens and self.announced.lower:
            start = self._expected_pool_blocks(prompt, now_s)
            for tier, end in self._lower_ends(prompt.keys, start).items():
                tokens = min(end * self.block_size, cached_tokens) - start * self.block_size
                if tokens > 0:
                    copied[tier] = tokens
                start = end
        return copied

    def lendable_tokens(self, prompt: Prompt, now_s: float) -> int:
        """What a peer could fetch now: computed blocks, in the pool or in host memory."""
        if not self.trusts_events:
            return self.cached_tokens(prompt, now_s)
        blocks = prefix_length(prompt.keys, self.announced.in_pool.__contains__)
        if held := self.announced.lower.get(Tier.HOST):
            blocks = prefix_length(prompt.keys, held.key_counts.__contains__, blocks)
        tokens = min(blocks * self.block_size, max(0, prompt.length - 1))
        return tokens - tokens % self.engine_block_size

    def tiers_in_use(self) -> list[Tier]:
        """Of the lower ones, fastest first."""
        return [t for t in LOWER_TIERS if self.reads_tier.get(t, t in self.announced.lower)]

    def tokens_by_tier(self) -> dict[Tier, int]:
        by_tier = {Tier.DEVICE: self.announced.pool, **self.announced.lower}
        return {t: len(by_tier[t].key_counts) * self.block_size for t in Tier if t in by_tier}

    def last_new_key(self, prompt: Prompt) -> int | None:
        """The last of its keys that an event will announce, unless one already has."""
        key = self.last_whole_key(prompt) if self._events_can_show(prompt) else None
        return None if key in self.announced.in_pool else key

    def tokens_in_use(self, prompt: Prompt, sharers: int = 1) -> int:
        """The length of the prompt's prefix that so many requests in flight here share."""
        nodes = self.tree.nodes
        blocks = prefix_length(prompt.keys, lambda k: k in nodes and nodes[k].ref_count >= sharers)
        return blocks * self.block_size

    def usable_tokens(self) -> int:
        return int(self.capacity_tokens * self.usable_share)

    def spare_tokens(self) -> int:
        """Room in the cache that holds nothing."""
        spare = self.usable_tokens() - self._held_tokens()
        return spare if spare > 0 else 0

    def fill(self) -> float:
        """The share of the cache that holds something."""
        held, usable = self._held_tokens(), self.capacity_tokens * self.usable_share
        return held / usable if held < usable else 1.0

    def acquire(self, prompt: Prompt, reserved_tokens: int) -> RadixNode | None:
        """A request is on its way. `reserved_tokens` of the pool hold no prompt of ours."""
        last_node = self.tree.acquire(prompt.keys)
        reserved_tokens = 0 if self.trusts_events else reserved_tokens
        self.tree.trim((self.usable_tokens() - reserved_tokens) // self.block_size)
        return last_node

    def release(
        self, prompt: Prompt, last_node: RadixNode | None, now_s: float, *, was_prefilled: bool
    ) -> None:
        self.tree.release(last_node, now_s, was_prefilled=was_prefilled)
        if not (was_prefilled and self.is_subscribed and self._events_can_show(prompt)):
            return
        if self._unconfirmed:
            self._unconfirmed = {n: due for n, due in self._unconfirmed.items() if due > now_s}
        key_counts = self.announced.in_pool
        if (due_key := self.last_whole_key(prompt)) is not None:
            self._silent_requests = 0 if due_key in key_counts else self._silent_requests + 1
        while last_node and last_node.keys[-1] not in key_counts:
            self._unconfirmed[last_node] = now_s + _EVENT_LAG_S
            last_node = last_node.parent

    def apply(
        self, event: KVEvent, now_s: float, *, has_other_keys: bool = False
    ) -> tuple[int, int] | None:
        """Gives the positions of any new tokens that no request of ours accounts for.

        `has_other_keys` says that the tree may have these blocks already, as inexact ones.
        """
        if isinstance(event, BlockStored):
            stored = self.announced.store(event)
            if (
                len(self.announced.pool.blocks) * event.block_size
                > _MAX_ANNOUNCED_SHARE * self.capacity_tokens
            ):
                self.announced.clear()  # removals are being lost
                self.saw_every_event = False
            if held := self.announced.lower.get(event.medium):
                most_tokens = max(_MAX_LOWER_SHARE * self.capacity_tokens, _LEAST_LOWER_TOKENS)
                held.trim(most_tokens // self.block_size)
            return self._add_to_tree(stored, now_s) if stored and not has_other_keys else None
        if isinstance(event, BlockRemoved):
            for key in self.announced.remove(event.block_hashes, event.medium):
                self.tree.evict(key)
        else:
            self.clear()
        return None

    def clear(self) -> None:
        """The replica's cache is known to be empty."""
        self.wipes += 1
        self.announced.clear()
        self.tree.trim(0)
        self._unconfirmed.clear()
        self.saw_every_event, self.usable_share = True, 1.0

    def correct(self, predicted: int, reported: int, used_at: float) -> None:
        """Compare a prediction with the answer. `used_at` is when its blocks were last used."""
        self._caches_answers |= reported > predicted
        # One block short is normal: speculative decoding recomputes the last.
        slack = max(self.block_size, self.engine_block_size) + predicted // 10
        if self.trusts_events or (predicted <= slack and reported <= slack):
            return
        if reported >= predicted - slack:
            self._shortfalls = 0
            self.usable_share = min(1.0, self.usable_share * _REGROW)
            return
        self._shortfalls += 1
        if self._shortfalls > 1:
            self.tree.trim_older_than(used_at)  # evicted or reset, and so is all that is older
            newer_share = len(self.tree) * self.block_size / self.capacity_tokens
            # A miss on blocks that were only just used has another cause than the cache's size.
            if newer_share > _MIN_SHARE:
                self.usable_share = min(1.0, _SHRINK * max(newer_share, self.usable_share))

    def _expected_pool_blocks(self, prompt: Prompt, now_s: float) -> int:
        keys, nodes, announced = prompt.keys, self.tree.nodes, self.announced.in_pool
        blocks = prefix_length(keys, announced.__contains__) if announced else 0
        if blocks == len(keys) or keys[blocks] not in nodes:
            return blocks
        if self.trusts_events and self._events_can_show(prompt):
            return prefix_length(keys, lambda key: self._is_coming(key, now_s), blocks)
        return prefix_length(keys, nodes.__contains__, blocks)

    def _lower_ends(self, keys: list[int], blocks: int) -> dict[Tier, int]:
        """How far each tier carries on a hit, from where the one above it stops."""
        ends = {}
        for tier in self.tiers_in_use():
            if held := self.announced.lower.get(tier):
                blocks = ends[tier] = prefix_length(keys, held.key_counts.__contains__, blocks)
        return ends

    def _held_tokens(self) -> int:
        sent, announced = len(self.tree.nodes), len(self.announced.in_pool)
        return self.block_size * (sent if sent > announced else announced)

    def _add_to_tree(self, stored: NewKeys, now_s: float) -> tuple[int, int] | None:
        nodes = self.tree.nodes
        if not stored.keys or stored.keys[-1] in nodes:
            return None
        if stored.parent is not None and stored.parent not in nodes:
            return None
        new_blocks = len(stored.keys) - self.tree.match(stored.keys)
        self.tree.add(stored.keys, stored.parent, now_s)
        end = nodes[stored.keys[-1]].end
        self.tree.trim(self.usable_tokens() // self.block_size)
        return (end - new_blocks) * self.block_size, end * self.block_size

    def _through_answer(self, prompt: Prompt, last_match: int) -> int:
        """An engine caches what it generates, which we never tokenise.

        A prompt is taken to repeat the last answer if a message of its own ends where that did.
        """
        node = self.tree.nodes.get(last_match)
        if not node or node.keys[-1] != last_match or not node.answer_end:
            return 0
        # The answer's count includes its end-of-sequence token, if it has one.
        repeats = node.answer_end in prompt.cuts or node.answer_end - 1 in prompt.cuts
        return node.answer_end - 1 if repeats else 0  # its last token is never computed

    def last_whole_key(self, prompt: Prompt) -> int | None:
        """The last that lies within the engine's own full blocks."""
        tokens = prompt.length - prompt.length % self.engine_block_size
        blocks = min(len(prompt.keys), tokens // self.block_size)
        return prompt.keys[blocks - 1] if blocks else None

    def _events_can_show(self, prompt: Prompt) -> bool:
        """Whether events would show this prompt's blocks under its own keys."""
        scope = prompt.scope
        return prompt.exact and (self.events_name_scopes or not (scope.adapter or scope.salt))

    def _is_coming(self, key: int, now_s: float) -> bool:
        """Whether a block has been sent for, and its event may be on the way."""
        node = self.tree.nodes.get(key)
        return node is not None and (node.ref_count > 0 or self._unconfirmed.get(node, 0) > now_s)
