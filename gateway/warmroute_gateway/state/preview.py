"""What a router would do with a request, as `/explain` shows it."""

from warmroute_core.bodies import Json
from warmroute_gateway.routing.request import RouteRequest
from warmroute_gateway.routing.router import Router


def describe_preview(router: Router, request: RouteRequest, now_s: float) -> Json:
    preview = router.preview(request, now_s)
    is_known = router.speed.is_known  # until then, the costs are not seconds
    return {
        "seen_tokens": request.history.seen_tokens,
        "replica": preview.endpoint.name if preview.endpoint else None,
        "prefill_replica": preview.prefill.name if preview.prefill else None,
        "pull_from": preview.pull.name if preview.pull else None,
        "would_be_held": preview.is_held,
        "replicas": [
            {
                "replica": each.endpoint.name,
                "cached_tokens": preview.candidates[each.endpoint],
                "copied_tokens": {tier.label: n for tier, n in each.copied.items()},
                "requests_in_flight": len(each.endpoint.in_flight),
                "overflow_tokens": each.overflow_tokens,
                "wait_s": each.wait_s if is_known else None,
                "prefill_s": each.prefill_s if is_known else None,
                "copy_s": each.terms_s["copy"] if is_known else None,
                "terms_s": each.terms_s if is_known else None,
                "cost_s": each.total_s if is_known else None,
            }
            for each in preview.estimates
        ],
    }
