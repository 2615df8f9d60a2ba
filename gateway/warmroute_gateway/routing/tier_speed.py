"""How long one endpoint takes to bring a hit back from host memory, disk or a peer."""

from warmroute_core.events import Tier
from warmroute_gateway.routing.speed import PrefillSpeed

TYPICAL_SHARES = {Tier.HOST: 0.1, Tier.DISK: 0.5, Tier.PEER: 0.25}
"""Of computing. For an 8B model on an H100, pinned memory was measured at 0.08."""
_SHARE_LIMITS = (0.001, 10.0)
_STEP = 0.3

TokensByTier = dict[Tier, int]
"""The tokens of a hit that each lower tier gives."""


class TierSpeed:
    def __init__(self, speed: PrefillSpeed) -> None:
        self.reported_s: dict[Tier, float] = {}
        """For a token, where the replica has timed its own copies."""
        self._speed = speed
        self._shares = dict(TYPICAL_SHARES)

    def token_s(self, tier: Tier) -> float:
        if self._speed.is_known and tier in self.reported_s:
            return self.reported_s[tier]
        return self._shares[tier] * self._speed.token_s

    def seconds(self, copied: TokensByTier) -> float:
        return sum(tokens * self.token_s(tier) for tier, tokens in copied.items())

    def learn(self, copied: TokensByTier, seconds: float, computing_s: float) -> None:
        """From a first token that took `seconds`, of which computing explains `computing_s`."""
        low, high = _SHARE_LIMITS
        copying_s = self.seconds(copied)
        surprise = max(0.0, seconds - computing_s) / copying_s - 1
        # The less of the time that a tier took, the less this says about it.
        for tier, tokens in copied.items():
            part = tokens * self.token_s(tier) / (copying_s + computing_s)
            share = self._shares[tier] * (1 + _STEP * part * min(surprise, 1 / _STEP))
            self._shares[tier] = min(high, max(low, share))
