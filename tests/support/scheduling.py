"""Drives a scheduler with no model. Blocks have four tokens, and every sampled token is 99."""

from warmroute_core.chain import HashChain
from warmroute_core.scope import Scope
from warmroute_replica.cache.manager import KVCacheManager
from warmroute_replica.engine.scheduler import Scheduler, StepLimits
from warmroute_replica.engine.sequence import Sequence


def make(blocks=16, tokens=64, adapters=1, policy="cheapest"):
    return Scheduler(KVCacheManager(blocks, HashChain(4)), StepLimits(tokens, 8, adapters), policy)


def add(scheduler, prompt, adapter=None, **settings):
    scheduler.add(sequence := Sequence(list(prompt), Scope("m", adapter), **settings))
    return sequence


def step(scheduler):
    output = scheduler.schedule()
    for chunk in output.chunks:
        if scheduler.complete_chunk(chunk):
            chunk.sequence.append(99)
    for transfer in output.transfers:
        finish(scheduler, transfer)
    return output


def finish(scheduler, transfer):
    scheduler.finish_transfer(transfer, sum(map(len, transfer.loads.values())))


def prefill(scheduler, prompt, **settings):
    """Compute a prompt and end it. Gives its hit."""
    sequence = add(scheduler, prompt, **settings)
    while len(sequence.tokens) == sequence.prompt_tokens:
        step(scheduler)
    scheduler.remove(sequence)
    return sequence.cached_tokens
