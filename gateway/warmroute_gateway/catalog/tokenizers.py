"""Finds each model's tokenizer, without which its prompts are routed by their text."""

import asyncio
import logging
from functools import partial

from warmroute_core.errors import StartupError, quote
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.catalog.model import ServedModel
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.settings.parse import SettingsError
from warmroute_gateway.settings.schema import Settings
from warmroute_gateway.tasks import Supervisor

log = logging.getLogger(__name__)

_WAIT_S = 20.0
"""How long a new model's replicas wait for its tokenizer before they serve without it."""


class TokenizerFinder:
    """The config file's word comes first, then the options', and then what the replicas name."""

    def __init__(self, config: GatewayConfig, tasks: Supervisor) -> None:
        """Blocks while it loads the one that `--tokenizer` names."""
        self._config, self._tasks = config, tasks
        self._named = {name: Tokenizer.load(name) for name in [config.tokenizer] if name}
        self._found: dict[ServedModel, Tokenizer] = {}
        self._in_use: dict[ServedModel, tuple[Tokenizer, str | None]] = {}
        self._searches: dict[tuple[str, str | None], asyncio.Task[None]] = {}

    def load_named(self, settings: Settings) -> None:
        """Those in the config file. Blocks, and raises `SettingsError`."""
        for model, own in settings.models.items():
            if own.tokenizer and own.tokenizer not in self._named:
                try:
                    self._named[own.tokenizer] = Tokenizer.load(own.tokenizer)
                except StartupError as error:
                    raise SettingsError(f"`models.{model}.tokenizer`: {error}") from None

    async def provide(self, model: ServedModel) -> None:
        searches = self.review(model)
        if searches and not model.router.all_endpoints:
            await asyncio.wait(searches, timeout=_WAIT_S)

    def review(self, model: ServedModel) -> list[asyncio.Task[None]]:
        """Give it the tokenizer that it should have, or else the searches for one."""
        name = model.settings.tokenizer or self._config.tokenizer
        if not (tokenizer := self._named[name] if name else self._found.get(model)):
            return [self._search_once(model, root) for root in model.roots]
        template = model.settings.chat_template or self._config.chat_template
        if self._in_use.get(model) != (tokenizer, template):
            self._in_use[model] = tokenizer, template
            model.reader.use_tokenizer(tokenizer.with_template(template))
        return []

    def _search_once(self, model: ServedModel, root: str | None) -> asyncio.Task[None]:
        if (key := (model.name, root)) not in self._searches:
            search = partial(self._search, model, root)
            self._searches[key] = self._tasks.start("Finding a tokenizer", search, restarts=False)
        return self._searches[key]

    async def _search(self, model: ServedModel, root: str | None) -> None:
        for name in dict.fromkeys(filter(None, (root, model.name))):
            try:
                self._found.setdefault(model, await asyncio.to_thread(Tokenizer.load, name))
            except StartupError as error:
                log.info("%s", quote(str(error), limit=300))
            else:
                self.review(model)
                return
        if not model.reader.any_hasher:
            log.warning(
                "No tokenizer was found for %s, so its prompts are routed by their text. That is "
                "less exact; --tokenizer or `models` in the config file names one.",
                quote(model.name),
            )
