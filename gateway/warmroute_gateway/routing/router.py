"""Chooses a replica for each request to one model."""

from collections.abc import Callable, Collection

from warmroute_core.chain import HashChain
from warmroute_gateway.routing.cost import CostModel
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.target import Dispatch, Target

Policy = Callable[[CostModel, Prompt, list[Target], float], list[float]]
"""A score for each replica. The lowest wins, and a tie goes to the one chosen longest ago."""


def _auto(costs: CostModel, prompt: Prompt, targets: list[Target], now_s: float) -> list[float]:
    return [estimate.total for estimate in costs.estimate(prompt, targets, now_s)]


def _longest_prefix(
    costs: CostModel, prompt: Prompt, targets: list[Target], now_s: float
) -> list[float]:
    # Load adds less than one token, so it only breaks ties.
    return [-each.cached_tokens(prompt, now_s) - 1 / (2 + len(each.in_flight)) for each in targets]


def _least_loaded(
    costs: CostModel, prompt: Prompt, targets: list[Target], now_s: float
) -> list[float]:
    return [len(target.in_flight) for target in targets]


def _round_robin(
    costs: CostModel, prompt: Prompt, targets: list[Target], now_s: float
) -> list[float]:
    return [0] * len(targets)


POLICIES: dict[str, Policy] = {
    "auto": _auto,
    "longest-prefix": _longest_prefix,
    "least-loaded": _least_loaded,
    "round-robin": _round_robin,
}


class Router:
    def __init__(self, chain: HashChain, policy: str) -> None:
        self.targets: list[Target] = []
        """The one chosen longest ago comes first."""
        self._policy = POLICIES[policy]
        self._costs = CostModel(chain.block_size)

    def dispatch(
        self, prompt: Prompt, now_s: float, avoid: Collection[Target] = ()
    ) -> Dispatch | None:
        """Choose, and count the request as load there. None if no replica can take it."""
        candidates = self._candidates(prompt, avoid)
        if not candidates:
            return None
        scores = self._policy(self._costs, prompt, candidates, now_s)
        target = candidates[scores.index(min(scores))]
        self.targets.remove(target)
        self.targets.append(target)
        self._costs.learn(prompt, target, now_s)
        return target.begin(prompt, now_s)

    def _candidates(self, prompt: Prompt, avoid: Collection[Target]) -> list[Target]:
        adapter = prompt.scope.adapter
        able = [
            target
            for target in self.targets
            if target.healthy
            and target not in avoid
            and (adapter is None or adapter in target.adapters)
        ]
        # A prompt that fits nowhere goes to the roomiest, which says so in its own words.
        limits = [target.max_model_len or float("inf") for target in able]
        needed = min(prompt.length + (prompt.max_tokens or 1), max(limits, default=0))
        return [target for target, limit in zip(able, limits, strict=True) if limit >= needed]
