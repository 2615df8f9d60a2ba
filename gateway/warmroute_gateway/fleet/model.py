"""One base model, with all that the gateway keeps for it."""

import asyncio
import logging
from collections import OrderedDict

import xxhash

from warmroute_core.chain import HashChain
from warmroute_core.chat import VLLM_RULES, Rules
from warmroute_core.errors import StartupError, quote
from warmroute_core.tokenizer import Tokenizer
from warmroute_core.window import RollingWindow
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.engines.registry import DIALECTS, GENERIC
from warmroute_gateway.fleet.dispatcher import Planner
from warmroute_gateway.fleet.scrape import Counts
from warmroute_gateway.prompts.hasher import PromptHasher
from warmroute_gateway.prompts.reader import UNKNOWN_LIMIT_TOKENS, PromptReader
from warmroute_gateway.routing.endpoint import Endpoint
from warmroute_gateway.routing.router import Router

log = logging.getLogger(__name__)

_DEFAULT_BLOCK_SIZE = 16
_MIN_BLOCK_SIZE = 4
_MAX_RESPONSES = 200_000
_MAX_DEPARTED = 1000


class ServedModel:
    def __init__(self, name: str, engine_block_size: int | None, config: GatewayConfig) -> None:
        """Its chain has the block size of its first replica, unless that makes too many keys."""
        block_size = engine_block_size or 0
        self.name = name
        # Gateways of one deployment make the same keys, so they can agree where a new chat goes.
        seed = xxhash.xxh3_64_intdigest((config.secret or "").encode())
        suits = block_size >= _MIN_BLOCK_SIZE
        self.chain = HashChain(block_size if suits else _DEFAULT_BLOCK_SIZE, seed=seed)
        self.router = Router(name, self.chain, config.policy)
        self.planner = Planner(self.router)
        self.other_rules: dict[str, Rules] = {}
        """For the dialects in its fleet that do not read a chat as vLLM does."""
        self.responses: OrderedDict[str, tuple[Endpoint | None, str | None]] = OrderedDict()
        """Who made each recent `/v1/responses` answer, and so keeps its state, and for whom."""
        self.reader = PromptReader(self.chain)
        self.window = RollingWindow(config.rolling_window)
        self.totals = Counts(None)
        """Of all the replicas that it has had."""
        self.departed_totals: dict[str, Counts | None] = {}
        """By name. A pod leaves its Service when it restarts, and its counters must go on."""
        self.losses = dict.fromkeys(("restart", "reset", "departure"), 0)
        """How often a replica's whole cache has gone, in each way."""
        self._chat_template = config.chat_template

    def review_endpoints(self) -> None:
        """Call when one of its replicas has come or changed."""
        endpoints = self.router.endpoints
        self.reader.limit_tokens = max(
            t.replica.max_model_len or UNKNOWN_LIMIT_TOKENS for t in endpoints
        )
        dialects = {DIALECTS.get(endpoint.replica.engine, GENERIC) for endpoint in endpoints}
        self.other_rules = {each.name: each.rules for each in dialects if each.rules != VLLM_RULES}

    def note_departure(self, name: str, totals: Counts | None) -> None:
        self.departed_totals[name] = totals
        if len(self.departed_totals) > _MAX_DEPARTED:
            del self.departed_totals[next(iter(self.departed_totals))]

    def fit_memory(self) -> None:
        """Call now and then, since the fleet's capacity changes."""
        if self.reader.hasher and self.router.endpoints:
            self.reader.hasher.pieces.fit(self.router.capacity_tokens())

    def remember_response(self, response_id: str, endpoint: Endpoint, tenant: str | None) -> None:
        self.responses[response_id] = endpoint, tenant
        if len(self.responses) > _MAX_RESPONSES:
            self.responses.popitem(last=False)

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        if not self.reader.any_hasher:
            self.reader.hasher = PromptHasher(tokenizer, self.chain)

    async def find_tokenizer(self, root: str | None) -> None:
        """Try the names that its replica gives. Until one loads, prompts are routed by text."""
        for name in dict.fromkeys(filter(None, (root, self.name))):
            try:
                tokenizer = await asyncio.to_thread(Tokenizer.load, name, self._chat_template)
            except StartupError as error:
                log.info("%s", quote(str(error), limit=300))
            else:
                self.use_tokenizer(tokenizer)
                return
        if self.reader.any_hasher:
            return
        log.warning(
            "No tokenizer was found for %s, so its prompts are routed by their text. That is less "
            "exact; --tokenizer names one.",
            quote(self.name),
        )
