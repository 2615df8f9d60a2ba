"""For tests in which blocks go from one replica to another."""

import random

from tests.support.servers import eventually
from warmroute_core.peers import NamedPeer


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(32, 256), k=length)


def naming(client, peer_url, secret=None):
    """The same client, with the headers by which a gateway names a peer."""
    return type(client)(client.http, client.url, client.model, NamedPeer(peer_url).headers(secret))


async def hold_no_blocks(*replicas):
    async def are_idle():
        return [await each.metric("vllm:kv_cache_usage_perc") for each in replicas] == [[0]] * len(
            replicas
        )

    await eventually(are_idle)


async def have_no_load(gateway):
    await eventually(
        lambda: not any(e.in_flight or e.sequences or e.prefills.queue for e in gateway.endpoints)
    )
