"""What a config file may say. Each field is the key of the same name, with its default."""

from typing import Annotated

from msgspec import Meta, Struct, field

from warmroute_core.overload.manager import default_body_bytes

VERSION = 1
_HELD_MIB = 1024

_Count = Annotated[int, Meta(ge=1)]
_Positive = Annotated[float, Meta(gt=0, le=1e9)]


class TenantSettings(Struct, frozen=True):
    keys: tuple[str, ...]
    """The SHA-256 of each, in hexadecimal."""
    models: tuple[str, ...] | None = None
    """Base models and adapters. None is all of them."""
    max_concurrent_requests: _Count | None = None
    tokens_per_minute: _Count | None = None
    weight: Annotated[float, Meta(ge=0.001, le=1e6)] = 1.0


class AdapterSettings(Struct, frozen=True):
    path: Annotated[str, Meta(min_length=1)]
    model: str | None = None
    copies: _Count = 2
    revision: str = ""

    @property
    def version(self) -> str:
        """Stands for its weights, which only the replicas can see."""
        return repr((self.path, self.revision))


class Limits(Struct, frozen=True):
    held_mib: _Positive = _HELD_MIB
    held_s: _Positive = 600
    first_token_s: _Positive = 600
    next_token_s: _Positive = 300
    unstreamed_answer_s: _Positive = 3600
    slow_reader_s: _Positive = 120
    bodies_mib: _Positive | None = None

    def body_bytes(self) -> int:
        """An operator who has raised `held_mib` has the memory for that."""
        mib = self.bodies_mib or (self.held_mib if self.held_mib > _HELD_MIB else None)
        return int(mib * 2**20) if mib else default_body_bytes()


class Settings(Struct, frozen=True):
    version: int = VERSION
    replicas: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    adapters: dict[str, AdapterSettings] = {}
    tenants: dict[str, TenantSettings] | None = None
    """None lets everyone in. Empty lets nobody in."""
    allow_unsalted_engines: bool = False
    load_routed_paths: tuple[str, ...] = (
        "/tokenize",
        "/detokenize",
        "/v1/embeddings",
        "/v1/messages/count_tokens",
        "/v1/rerank",
        "/v1/score",
    )
    limits: Limits = field(default_factory=Limits)
