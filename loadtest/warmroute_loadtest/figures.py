"""The figures of one run, simulated or real."""

import bisect
import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_PROMPT_SIZES = (1000, 4000, 16_000, 64_000)
_CURVE_POINTS = 200
_ERRORS_SHOWN = 10


class RequestResult(NamedTuple):
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int
    first_token_s: float
    """From when it was sent, as is the next."""
    total_s: float


@dataclass(slots=True)
class RunResult:
    """One pass through a trace, or several added up."""

    answers: list[RequestResult] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    duration_s: float = 0.0


def percentile(ordered: list[float], share: float) -> float:
    return ordered[max(0, math.ceil(round(share * len(ordered), 6)) - 1)]


def figures_of(run: RunResult) -> dict[str, Any]:
    answers, seconds = run.answers, run.duration_s or 1
    times_s = sorted(each.first_token_s for each in answers)
    gaps_s = [
        (each.total_s - each.first_token_s) / (each.output_tokens - 1)
        for each in answers
        if each.output_tokens > 1
    ]
    by_size = defaultdict(list)
    for answer in answers:
        by_size[bisect.bisect(_PROMPT_SIZES, answer.prompt_tokens)].append(answer)
    shares = [point / _CURVE_POINTS for point in range(_CURVE_POINTS + 1)] if answers else []
    return {
        "answered": len(answers),
        "failed": run.errors.total(),
        "errors": [{"error": e, "requests": n} for e, n in run.errors.most_common(_ERRORS_SHOWN)],
        "hit_rate": _hit_rate(answers),
        "ttft_s": _spread(times_s),
        "time_per_output_token_s": _spread(gaps_s),
        "mean_total_s": statistics.fmean(each.total_s for each in answers) if answers else None,
        "duration_s": seconds,
        "requests_per_second": len(answers) / seconds,
        "prompt_tokens_per_second": sum(each.prompt_tokens for each in answers) / seconds,
        "output_tokens_per_second": sum(each.output_tokens for each in answers) / seconds,
        "by_prompt_size": [
            {
                "from_tokens": (0, *_PROMPT_SIZES)[index],
                "under_tokens": (*_PROMPT_SIZES, None)[index],
                "requests": len(group),
                "hit_rate": _hit_rate(group),
                "ttft_s": _spread([each.first_token_s for each in group]),
            }
            for index, group in sorted(by_size.items())
        ],
        "ttft_quantiles_s": [percentile(times_s, share) for share in shares],
    }


def _hit_rate(answers: list[RequestResult]) -> float | None:
    """An engine that reports hits may leave out a count of zero."""
    hits = [each.cached_tokens for each in answers if each.cached_tokens is not None]
    return sum(hits) / max(1, sum(each.prompt_tokens for each in answers)) if hits else None


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not (ordered := sorted(seconds)):
        return None
    percentiles = {f"p{each}": percentile(ordered, each / 100) for each in (50, 90, 99)}
    return {"mean": statistics.fmean(ordered), **percentiles}
