"""The prefill that one endpoint still has to do, in the order in which it was sent."""

from dataclasses import dataclass

from warmroute_gateway.routing.speed import PrefillSpeed, depth_sum

OVERDUE_WEIGHT = 0.5
"""A first token that is late is expected to take this share of its lateness again."""
_GIVE_UP = 20
"""So many times late, it is waiting for something else, and must not hold up the rest."""
_SLOWNESS_STEP = 0.1
_SLOWNESS_LIMITS = (0.2, 5.0)
_RECOVERY_PERIODS = 100
"""A slow replica that gets no work is half forgiven after so many of its last busy period."""


@dataclass(eq=False, slots=True)
class Prefill:
    start: int
    end: int
    keys: list[int]
    shows_first_token: bool
    """If not, it is taken to be done when it should be."""
    last_key: int | None = None
    """If the event that announces this block stands for its first token."""


class PrefillQueue:
    def __init__(self, speed: PrefillSpeed) -> None:
        self._speed = speed
        self.queue: list[Prefill] = []
        self.policy = "fcfs"
        """The order in which the replica computes prompts, by its own name for it."""
        self._tokens, self._depths = 0, 0.0
        self._head_since_s = 0.0
        self._period: tuple[float, int, float] | None = None
        """The busy period's start, tokens and depths, unless something has spoiled it."""
        self._slowness = 1.0
        self._sampled_s, self._recovery_s = 0.0, 1.0

    @property
    def is_first_come(self) -> bool:
        return self.policy == "fcfs"

    def slowness(self, now_s: float) -> float:
        """Its prefill time over the fleet's."""
        return 1 + (self._slowness - 1) / (1 + (now_s - self._sampled_s) / self._recovery_s)

    def seconds(self, now_s: float) -> float:
        if not self.queue:
            return 0.0
        speed = self._speed
        if not speed.is_known:
            return speed.work_s(self._tokens, self._depths)
        slowness = self.slowness(now_s)
        while self.queue:
            head = self.queue[0]
            head_s = slowness * speed.prefill_s(head.start, head.end)
            left_s = self._head_since_s + head_s - now_s
            if head.shows_first_token and -left_s > _GIVE_UP * (head_s + speed.fixed_s):
                self.discard(head, now_s)
                continue
            if left_s > 0 or head.shows_first_token:
                if left_s < 0:
                    left_s = OVERDUE_WEIGHT * max(0.0, -left_s - speed.fixed_s)
                return slowness * speed.work_s(self._tokens, self._depths) - head_s + left_s
            self._drop(0)
            self._head_since_s += head_s
        return 0.0

    def seconds_beside(self, prefill_s: float) -> float:
        """What a prefill and this queue would cost each other, if the cheaper always goes first."""
        speed = self._speed
        waits = (min(prefill_s, speed.prefill_s(each.start, each.end)) for each in self.queue)
        return speed.fixed_s + sum(waits)

    def add(self, prefill: Prefill, now_s: float, position: int | None = None) -> None:
        self.seconds(now_s)
        tokens, depths = prefill.end - prefill.start, depth_sum(prefill.start, prefill.end)
        if not self.queue:
            self._head_since_s, self._period = now_s, (now_s, 0, 0.0)
        if self._period and prefill.shows_first_token:
            self._period = (self._period[0], self._period[1] + tokens, self._period[2] + depths)
        else:
            self._period = None
        self.queue.insert(len(self.queue) if position is None else position, prefill)
        self._tokens += tokens
        self._depths += depths

    def finish(self, prefill: Prefill, now_s: float) -> None:
        """Its first token has come."""
        if prefill not in self.queue:
            return
        if (index := self.queue.index(prefill)) and not self.is_first_come:
            self._drop(index)
            paused_s = self._speed.prefill_s(prefill.start, prefill.end)
            self._head_since_s = min(now_s, self._head_since_s + paused_s)
            return
        for _ in range(index + 1):
            self._drop(0)
        self._head_since_s = now_s
        if self._period and not self.queue:
            began_at, tokens, depths = self._period
            self._learn(tokens, depths, now_s - began_at, now_s)

    def discard(self, prefill: Prefill, now_s: float) -> None:
        """It is over, at a time that says nothing about speed."""
        if prefill in self.queue:
            index = self.queue.index(prefill)
            self._drop(index)
            self._period = None
            if index == 0:
                self._head_since_s = now_s

    def skip_timing(self) -> None:
        self._period = None

    def _drop(self, index: int) -> None:
        prefill = self.queue.pop(index)
        self._tokens -= prefill.end - prefill.start
        self._depths -= depth_sum(prefill.start, prefill.end)

    def _learn(self, tokens: int, depths: float, seconds: float, now_s: float) -> None:
        speed = self._speed
        if speed.is_known and seconds > 0:
            work_s, slowness = speed.work_s(tokens, depths), self.slowness(now_s)
            low, high = _SLOWNESS_LIMITS
            ratio = min(high, max(low, seconds / (speed.fixed_s + work_s)))
            # A short prefill is mostly fixed time, and says little about the replica's speed.
            step = _SLOWNESS_STEP * work_s / (speed.fixed_s + work_s)
            self._slowness = slowness + step * (ratio - slowness)
            self._sampled_s, self._recovery_s = now_s, _RECOVERY_PERIODS * seconds
        speed.learn(tokens, depths, seconds)
