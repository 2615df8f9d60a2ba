"""Sets fields in a body that is to go on otherwise as it came."""

import json

import msgspec

from warmroute_core.bodies import Json

_raw_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])
_SPACE_BYTES = 64


class _Name:
    """A type that the decoder does not know, so that it shows each key to its hook."""


def with_fields(raw: bytes, overrides: Json) -> bytes:
    """Other values keep their bytes, and no duplicate key stays. `msgspec.UNSET` removes one."""
    try:
        return msgspec.json.encode(_set_only(_raw_decoder.decode(raw) | overrides))
    except ValueError:  # it is JSON only as Python reads it, and so must be written back that way
        kept = _set_only(json.loads(raw, strict=False) | overrides)
        return json.dumps(kept | msgspec.to_builtins(_set_only(overrides))).encode()


def _set_only(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not msgspec.UNSET}


def may_repeat_a_name(raw: bytes) -> bool:
    """Whether two of its fields have one name, or it is not strict JSON and so might."""
    names: set[str] = set()

    def note(_: type, name: str) -> _Name:
        if name in names:
            raise ValueError(name)
        names.add(name)
        return _Name()

    try:
        msgspec.json.decode(raw, type=dict[_Name, msgspec.Raw], dec_hook=note)
    except ValueError:
        return True
    return False


def with_new_fields(raw: bytes, fields: Json) -> list[bytes | memoryview] | None:
    """In two pieces, with no copy, for a body that has other fields only. None unless in UTF-8."""
    ending = raw[-_SPACE_BYTES:]
    kept = ending.rstrip()
    if not kept.endswith(b"}") or b"\0" in ending:
        return None
    closing_at = len(raw) - len(ending) + len(kept) - 1
    return [memoryview(raw)[:closing_at], b"," + msgspec.json.encode(_set_only(fields))[1:]]
