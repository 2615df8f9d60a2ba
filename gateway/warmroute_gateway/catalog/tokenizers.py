"""Finds each model's tokenizer, without which its prompts are routed by their text."""

import asyncio
import logging
from functools import partial

from warmroute_core.errors import StartupError, quote
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.catalog.model import ServedModel
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.tasks import Supervisor

log = logging.getLogger(__name__)

_WAIT_S = 20.0
"""How long a new model's replicas wait for its tokenizer before they serve without it."""


class TokenizerFinder:
    def __init__(self, config: GatewayConfig, tasks: Supervisor) -> None:
        """Blocks while it loads the one that `--tokenizer` names."""
        self._template = config.chat_template
        self._given = Tokenizer.load(config.tokenizer, self._template) if config.tokenizer else None
        self._tasks = tasks
        self._searches: dict[tuple[str, str | None], asyncio.Task[None]] = {}

    async def provide(self, model: ServedModel, root: str | None) -> None:
        """`root` is as one of its replicas lists it. In a mixed fleet, only some may name one."""
        if self._given:
            model.reader.use_tokenizer(self._given)
        if model.reader.any_hasher:
            return
        if (key := (model.name, root)) not in self._searches:
            search = partial(self._search, model, root)
            self._searches[key] = self._tasks.start("Finding a tokenizer", search, restarts=False)
        if not model.router.endpoints:
            await asyncio.wait([self._searches[key]], timeout=_WAIT_S)

    async def _search(self, model: ServedModel, root: str | None) -> None:
        for name in dict.fromkeys(filter(None, (root, model.name))):
            try:
                tokenizer = await asyncio.to_thread(Tokenizer.load, name, self._template)
                model.reader.use_tokenizer(tokenizer)
                return
            except StartupError as error:
                log.info("%s", quote(str(error), limit=300))
        if not model.reader.any_hasher:
            log.warning(
                "No tokenizer was found for %s, so its prompts are routed by their text. That is "
                "less exact; --tokenizer names one.",
                quote(model.name),
            )
