"""Tells a tenant where it stands with its limits, in the headers that its API's clients read."""

import math
import time
from datetime import UTC, datetime

from warmroute_gateway.state.quota import Quota

_LONGEST_S = 10.0**9


def rate_limit_headers(quota: Quota, path: str) -> dict[str, str]:
    headers, now_s = {}, time.monotonic()
    for unit, bucket in quota.buckets.items():
        if not bucket.limit:
            continue
        spent = bucket.spent(now_s)
        full_in_s = min(bucket.leak_s(spent), _LONGEST_S)
        if path.startswith("/v1/messages"):
            name, reset = f"anthropic-ratelimit-{unit}-{{}}", _instant(full_in_s)
        else:
            name, reset = f"x-ratelimit-{{}}-{unit}", _duration(full_in_s)
        headers[name.format("limit")] = str(bucket.limit)
        headers[name.format("remaining")] = str(max(0, bucket.limit - math.ceil(spent)))
        headers[name.format("reset")] = reset
    return headers


def _instant(from_now_s: float) -> str:
    return f"{datetime.fromtimestamp(math.ceil(time.time() + from_now_s), UTC):%Y-%m-%dT%H:%M:%SZ}"


def _duration(seconds: float) -> str:
    """As OpenAI writes one: 20ms, 1.5s or 6m0s."""
    minutes, milliseconds = divmod(math.ceil(1000 * seconds), 60_000)
    if minutes:
        return f"{minutes}m{milliseconds / 1000:g}s"
    return f"{milliseconds}ms" if 0 < milliseconds < 1000 else f"{milliseconds / 1000:g}s"
