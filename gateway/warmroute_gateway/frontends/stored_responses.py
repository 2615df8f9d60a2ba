"""`GET` and `DELETE /v1/responses/{id}`."""

import re

import msgspec

from warmroute_core.errors import ApiError, quote
from warmroute_core.http1.messages import JSON_TYPE, HttpRequest, HttpResponse
from warmroute_gateway.pipeline.turn import unknown_response
from warmroute_gateway.responses.store import ResponseStore, StoredResponse

RESPONSE_PATH = re.compile("/v1/responses/([^/]{1,256})")


async def serve_stored(
    request: HttpRequest, response_id: str, tenant: str | None, store: ResponseStore
) -> HttpResponse:
    if re.search(r"[?&]stream=true\b", request.target, re.IGNORECASE):
        raise ApiError("A stored response cannot be streamed again. Leave `stream` out.", "stream")
    if (method := request.method) not in ("GET", "HEAD", "DELETE"):
        message = f"Not Found: {method} {quote(f'/v1/responses/{response_id}')}"
        raise ApiError(message, status=404)
    found = await store.find(tenant, [response_id], "body")
    if not (body := next((each.body for each in found if each.id == response_id), None)):
        raise unknown_response(response_id)
    if method == "DELETE":
        await store.put(tenant, StoredResponse(response_id, is_deleted=True))
        body = msgspec.json.encode({"id": response_id, "object": "response", "deleted": True})
    return HttpResponse(200, [JSON_TYPE], body)
