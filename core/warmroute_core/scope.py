"""The cache scope: which requests may share KV blocks."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Scope:
    """Two requests share cached blocks only when their scopes are equal."""

    model: str
    adapter: str | None = None
    salt: str | None = None
    adapter_digest: str | None = None
    """Of the adapter's weights, where they are known. A name can be given to new weights."""

    def encode(self) -> bytes:
        """Bytes that differ for any two scopes: each part is labelled and length-prefixed."""
        parts = {b"m": self.model, b"a": self.adapter, b"s": self.salt, b"d": self.adapter_digest}
        present = {label: text.encode() for label, text in parts.items() if text is not None}
        return b"".join(b"%b%d:%b" % (label, len(data), data) for label, data in present.items())
