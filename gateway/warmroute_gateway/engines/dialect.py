"""What an engine's file can say about it."""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from warmroute_core.bodies import Json
from warmroute_core.chat import DEFAULT_RULES
from warmroute_gateway.engines.control import Control, StatusError
from warmroute_gateway.routing.endpoint import Capability, KvFacts

COMMON_ROUTES = (
    "/detokenize",
    "/tokenize",
    "/v1/embeddings",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/responses",
)
Version = tuple[int, ...]
CounterKey = Literal[
    "requests", "queries", "hits", "block_queries", "block_hits", "cached", "prompt", "computed"
]
GaugeKey = Literal["running", "waiting", "kv_share", "block_size", "pool_tokens", "adapter_slots"]


class EventPorts(NamedTuple):
    """Where one rank publishes its KV events over ZMQ, and where it replays them."""

    live: int
    replay: int | None


class Bootstrap(NamedTuple):
    """Where a decode replica finds the one that is computing its prompt."""

    host: str
    port: int
    rank: int
    ranks: int


class _Release(msgspec.Struct):
    version: str = ""


class Dialect:
    """How to talk to one engine. A subclass states where its engine differs from these defaults."""

    name: str
    owner: str | None = None
    """What the engine puts in `owned_by`, if that is not its `name`."""
    title = ""
    """Its name in a sentence."""
    serves_one_model = True
    """Whether the names that it lists with no `root` all stand for the same weights."""

    # Requests
    rules = DEFAULT_RULES
    """For turning messages into text."""
    streams_usage = True
    """Whether it is known to take `stream_options.include_usage`."""
    routes: tuple[str, ...] = ()
    """Those that it can serve, of the ones that not every engine has."""
    may_have_responses = True
    """Whether `/v1/responses` is worth a try. If it is not there, the engine is sent chats."""
    may_keep_responses = False
    """Whether it can be set up to follow a `previous_response_id`, and refuses one otherwise."""
    has_unique_response_ids = True
    has_bare_response_events = False
    """Whether they lack the indices by which clients put a response together."""
    pads_responses = False
    """The Responses API demands `cached_tokens`. Whether its zero there may mean "not counted"."""
    steering_fields: tuple[str, ...] = ()
    """What no tenant may send, as `field` or `object.field`: with these it would use another
    adapter, cache, rank or prompt than the request seems to, or call a host, or run code."""
    steering_headers: tuple[str, ...] = ()
    """The same, as the starts of headers' names. They are dropped."""
    namespace_field: str | None = None
    """One that keeps caches apart as a salt does, and that its events leave out."""
    unknown_name_statuses: tuple[int, ...] = (404,)
    unknown_name_error = re.compile(rb"model", re.IGNORECASE)
    """How it says that it lacks the model or adapter asked for."""
    too_long_error: re.Pattern[bytes] | None = None
    """Its words for a request that is over its context. The first group that matches is that."""
    unsupported_statuses: tuple[int, ...] = (404, 405, 501)
    """Its answers to a request that another kind of engine may be able to serve."""
    capabilities: Mapping[Capability, Version] = {
        Capability.SALTS: (),
        Capability.MESSAGE_SALTS: (),
    }
    """Each with the first release that is sure to have it."""

    prefill_fields: Json = {}
    """With these, it keeps a prompt's KV for another replica to fetch."""
    pairing_fields: tuple[str, ...] = ()
    """A client that sends one of these is splitting its request itself."""

    # Control
    health_route: str | None = "/health"
    """It must be cheap, and may be missing."""
    version_route: str | None = None
    adapter_routes: str | None = None
    """What comes before `/load_lora_adapter`, if it has that."""
    takes_secret = False
    """Whether its routes that change things want the deployment secret."""
    streams_events = False
    """Whether it has warmroute's event stream, which misses nothing and ends with its process."""
    block_size: int | None = None
    """Where the engine does not report one."""

    # Its metrics' names, each with its meaning to `fleet/scrape.py`
    counters: Mapping[str, CounterKey] = {}
    """A hit rate takes `queries` and `hits`, or `cached` with `prompt` or `computed`."""
    gauges: Mapping[str, GaugeKey] = {}
    tier_metrics: Mapping[str, tuple[Literal["hits", "speed", "too_slow"], str]] = {}
    """These also have the label that names the tier."""
    info_metrics: Mapping[str, Callable[[dict[str, str]], dict[str, Any]]] = {}
    """Those whose values are in their labels, each with a function that reads them."""
    rank_label: str | None = None
    counts_lazily = False
    """Whether its counters are missing from the page until its first request."""

    # What `doctor` advises for a lack of KV events, `cached_tokens`, gauges, adapters and caches
    events_flag: str | None = None
    hits_flag: str | None = None
    metrics_flag: str | None = None
    adapters_flag: str | None = None
    host_tier_flag: str | None = None
    cache_remedy = "Turn on its prefix cache."
    lost_events_remedy = "Let the gateway reach its event ports."

    def adapter_prefix(self, model: str) -> str:
        """What must come before an adapter's name in a request's `model`."""
        return ""

    def short_name(self, listed: str) -> str:
        """Another name by which it takes a model that it lists."""
        return listed

    def can_respond(self, body: Json) -> bool:
        """Whether its `/v1/responses` does all that this request asks. If not, it gets a chat."""
        return True

    def sanitize(self, body: Json) -> Json:
        """New values for any fields with which a request would mislead the gateway."""
        return {}

    def decode_fields(self, prefill_answer: bytes) -> Json:
        """With which another replica fetches that prompt's KV. Empty if it has not been kept."""
        return {}

    def bootstrap_fields(self, prefill: Bootstrap) -> Json:
        """For both halves of a request, where they run side by side."""
        return {}

    async def find_kv(self, control: Control, entries: Iterable[Json]) -> KvFacts:
        """`entries` are those of its `/v1/models`."""
        return KvFacts()

    async def find_tokenizer(self, control: Control) -> str | None:
        """Its tokenizer's name or folder, if `root` in `/v1/models` does not give that."""
        return None

    async def find_event_ports(self, control: Control) -> dict[int, EventPorts]:
        """By rank. Empty if it publishes no events."""
        return {}

    async def reset_cache(self, control: Control, *, external: bool) -> None:
        """Raises one of `control.ERRORS`, with the reason. `external` covers shared tiers too."""
        raise ValueError("its engine has no route for that")

    async def find_capabilities(self, control: Control) -> frozenset[Capability]:
        """An engine that does not say which release it is counts as a recent one."""
        version: Version = ()
        if self.version_route:
            with contextlib.suppress(StatusError, msgspec.DecodeError):
                page = await control.ask(self.version_route)
                numbers = re.findall(r"\d{1,9}", msgspec.json.decode(page, type=_Release).version)
                version = tuple(map(int, numbers[:3]))
        known = self.capabilities.items()
        return frozenset(each for each, since in known if not version or version >= since)
