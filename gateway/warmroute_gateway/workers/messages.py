"""What a worker and its main process say to each other, besides plans and reports."""

from typing import Literal, NamedTuple

from warmroute_gateway.responses.store import ResponsePart, StoredResponse
from warmroute_gateway.routing.endpoint import Capability, KvFacts
from warmroute_gateway.routing.prompt import Usage
from warmroute_gateway.state.channel import WireMessage
from warmroute_gateway.state.local import ResponseOwner
from warmroute_gateway.state.quota import Unit

SILENCE_S = 30.0
"""After so long, either takes the other to be stuck."""

# Notices to a worker. What operators and replicas wrote goes as JSON, where numbers have no limit.


class SettingsNews(WireMessage):
    settings: bytes


class AdapterNews(WireMessage):
    declared: bytes


class ModelNews(WireMessage):
    name: str
    block_size: int
    tokenizer: bytes | None
    """It is sent whole, so that no worker can load another revision."""


class EndpointFacts(NamedTuple):
    model: str
    rank: int
    engine_block_size: int
    pool_tokens: int | None


class ReplicaNews(WireMessage):
    """All that a request's steps read of a replica."""

    number: int
    """Which no other replica has had."""
    name: str
    url: str
    listing: bytes | None
    endpoints: list[EndpointFacts]
    capabilities: frozenset[Capability]
    adapter_versions: dict[str, str]
    healthy: bool
    is_hung: bool
    is_removed: bool
    is_prefill: bool
    kv: KvFacts


class CaughtUp(WireMessage):
    """A new worker has been told everything."""


# Notices from a worker


class Serving(WireMessage):
    pass


class ReplicaReport(WireMessage):
    """A call of one of a replica's methods, after an attempt."""

    replica: int
    method: Literal[
        "mark_unreachable", "note_broken_stream", "note_failure", "note_success", "probe_soon"
    ]
    arguments: tuple[str, ...] = ()


class Answered(WireMessage):
    """The arguments of `LiveEndpoint.note_answer`."""

    model: str
    address: str
    route: str
    usage: Usage | None
    predicted: int
    is_responses: bool


class Adjust(WireMessage):
    tenant: str
    unit: Unit
    amount: int


class Remember(WireMessage):
    response_id: str
    owner: ResponseOwner


# A worker's calls, each with its reply


class Enter(WireMessage):
    """A place that is given is kept until the call is cancelled."""

    tenant: str


class Entered(WireMessage):
    has_place: bool


class Spend(WireMessage):
    tenant: str
    unit: Unit
    amount: int


class Spent(WireMessage):
    excess: float
    spent: float


class Recall(WireMessage):
    response_id: str


class Recalled(WireMessage):
    owner: ResponseOwner | None


class PutResponse(WireMessage):
    tenant: str | None
    response: StoredResponse


class FindResponses(WireMessage):
    tenant: str | None
    ids: list[str]
    part: ResponsePart


class FoundResponses(WireMessage):
    responses: list[StoredResponse]


class ProbeNow(WireMessage):
    pass


class EnsureLoaded(WireMessage):
    adapter: str
