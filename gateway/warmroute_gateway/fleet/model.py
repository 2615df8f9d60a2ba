"""One base model, with all that the gateway keeps for it."""

import asyncio
import logging

from warmroute_core.chain import HashChain
from warmroute_core.errors import StartupError, quote
from warmroute_core.tokenizer import Tokenizer
from warmroute_core.window import RollingWindow
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.prompts.reader import PromptReader, TokenChainer
from warmroute_gateway.routing.router import Router

log = logging.getLogger(__name__)

_DEFAULT_BLOCK_SIZE = 16
_MIN_BLOCK_SIZE = 4


class ServedModel:
    def __init__(self, name: str, engine_block_size: int | None, config: GatewayConfig) -> None:
        """Its chain has the block size of its first replica, unless that makes too many keys."""
        block_size = engine_block_size or 0
        self.name = name
        self.chain = HashChain(block_size if block_size >= _MIN_BLOCK_SIZE else _DEFAULT_BLOCK_SIZE)
        self.router = Router(self.chain, config.policy)
        self.reader = PromptReader(self.chain)
        self.window = RollingWindow(config.rolling_window)
        self._chat_template = config.chat_template

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.reader.chainer = TokenChainer(tokenizer, self.chain)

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
        log.warning(
            "No tokenizer was found for %s, so its prompts are routed by their text. That is less "
            "exact; --tokenizer names one.",
            quote(self.name),
        )
