"""Prefill and decode replicas that keep the rules of vLLM's NIXL and SGLang's bootstrap."""

import asyncio
import json
import secrets

from aiohttp import web

TEXT, PREFILL_HIT = "the answer", 32


async def answer_with(request, body, hit, **more):
    usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": 1}
    usage["prompt_tokens_details"] = {"cached_tokens": hit}
    choices = [{"index": 0, "text": TEXT, "finish_reason": "length"}]
    if not body.get("stream"):
        return web.json_response({"id": "a", "choices": choices, "usage": usage} | more)
    events = [{"id": "a", "choices": choices}, {"id": "a", "choices": [], "usage": usage}]
    text = "".join(f"data: {each}\n\n" for each in (*map(json.dumps, events), "[DONE]"))
    return web.Response(text=text, content_type="text/event-stream")


def error(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


class Halves:
    """What the two have been sent, and how the test wants them to behave."""

    def __init__(self):
        self.prefills, self.decodes, self.ids, self.under_way = [], [], set(), 0
        self.prefill_statuses, self.decode_statuses = [], []
        """For their next requests."""
        self.may_prefill = asyncio.Event()
        self.may_prefill.set()

    async def prefill(self, request):
        return await self._serve(request, self.prefills, self.prefill_statuses, self._prefill)

    async def decode(self, request):
        return await self._serve(request, self.decodes, self.decode_statuses, self._decode)

    async def _serve(self, request, seen, statuses, handler):
        seen.append(body := await request.json())
        self.ids.add(request.headers["x-request-id"])
        self.under_way += 1
        try:
            return (
                error(statuses.pop(0), "It failed.") if statuses else await handler(request, body)
            )
        finally:
            self.under_way -= 1


class Nixl(Halves):
    """One after the other. The prefill's answer says where its blocks are pinned."""

    def __init__(self):
        super().__init__()
        self.has_connector, self.pinned = True, {}

    async def _prefill(self, request, body):
        if "stream_options" in body and not body.get("stream"):
            return error(400, "Stream options can only be defined when `stream=True`.")
        await self.may_prefill.wait()
        params = None
        if self.has_connector and body.get("kv_transfer_params", {}).get("do_remote_decode"):
            params = {"do_remote_prefill": True, "do_remote_decode": False, "remote_port": 5600}
            params |= {"remote_request_id": secrets.token_hex(), "remote_block_ids": [[1, 2]]}
            self.pinned[params["remote_request_id"]] = params, body.get("cache_salt")
        return await answer_with(request, body, PREFILL_HIT, kv_transfer_params=params)

    async def _decode(self, request, body):
        if not (params := body.get("kv_transfer_params")):
            return await answer_with(request, body, 0)
        if self.pinned.pop(params.get("remote_request_id"), None) != (
            params,
            body.get("cache_salt"),
        ):
            return error(500, "The KV could not be loaded.")
        # With no `remote_prefill_cached_tokens`, all that was transferred counts as cached.
        return await answer_with(request, body, len(body["prompt"]) - 1)


class Bootstrapped(Halves):
    """Side by side, paired by their room. Each waits for the other."""

    def __init__(self):
        super().__init__()
        self._rooms = {}

    def _room(self, body):
        return self._rooms.setdefault(body["bootstrap_room"], (asyncio.Event(), asyncio.Event()))

    async def _prefill(self, request, body):
        if body.get("bootstrap_room") is None:
            return error(400, "Disaggregated request received without bootstrap room id")
        allocated, sent = self._room(body)
        await allocated.wait()
        await self.may_prefill.wait()
        sent.set()
        await asyncio.sleep(0.05)  # so that the decode ends first
        self.drained = True
        return await answer_with(request, body, PREFILL_HIT)

    async def _decode(self, request, body):
        if body.get("bootstrap_room") is None:
            return error(400, "Disaggregated request received without bootstrap room id")
        allocated, sent = self._room(body)
        allocated.set()
        await sent.wait()
        return await answer_with(request, body, PREFILL_HIT)
