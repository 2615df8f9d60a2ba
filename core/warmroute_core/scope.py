"""The cache scope: which requests may share KV blocks."""

from typing import NamedTuple


class Scope(NamedTuple):
    """Two requests share cached blocks only when their scopes are equal."""

    model: str
    adapter: str | None = None
    salt: str | None = None
    adapter_digest: str | None = None
    """Of the adapter's weights, where they are known. A name can be given to new weights."""

    def encode(self) -> bytes:
        """Bytes that differ for any two scopes: each part is labelled and length-prefixed."""
        encoded = b""
        for label, text in zip(b"masd", self, strict=True):
            if text is not None:
                encoded += b"%c%d:%b" % (label, len(data := text.encode()), data)
        return encoded
