"""Adds to an engine's own events the fields that it leaves out and that clients need."""

import time

from warmroute_core.bodies import Json

_IN_A_PART = ("response.content_part.", "response.output_text.", "response.reasoning_text.")


class EventMender:
    """For one stream, whose items have one part each. Nothing that an event says is changed."""

    def __init__(self, model: str) -> None:
        self._about: Json = {"created_at": int(time.time()), "model": model, "output": []}
        self._places: dict[str, int] = {}
        """Of its items, by id."""
        self._count = 0

    def mended(self, event: Json) -> Json:
        missing: Json = {"sequence_number": self._count}
        self._count += 1
        if isinstance(response := event.get("response"), dict):
            event["response"] = response | {
                k: v for k, v in self._about.items() if k not in response
            }
            items = response.get("output")
            for each in items if isinstance(items, list) else ():
                _give_id(each)
        item_id = _give_id(event.get("item")) or event.get("item_id")
        if isinstance(item_id, str):
            missing["output_index"] = self._places.setdefault(item_id, len(self._places))
        if str(event.get("type")).startswith(_IN_A_PART):
            missing["content_index"] = 0
        return event | {name: value for name, value in missing.items() if name not in event}


def _give_id(item: object) -> object:
    """A call with no `id` goes by its `call_id` in the other events."""
    return item.setdefault("id", item.get("call_id")) if isinstance(item, dict) else None
