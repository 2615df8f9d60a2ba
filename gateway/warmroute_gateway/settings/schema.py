"""What a config file may say. Each field is the key of the same name, with its default."""

from typing import Annotated, Literal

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
    """Base models, adapters and aliases. None is all of them."""
    max_concurrent_requests: _Count | None = None
    requests_per_minute: _Count | None = None
    tokens_per_minute: _Count | None = None
    weight: Annotated[float, Meta(ge=0.001, le=1e6)] = 1.0
    service_class: Literal["interactive", "batch"] = field(default="interactive", name="class")


class ModelSettings(Struct, frozen=True):
    """Each replaces the option of the same name, for one model."""

    tokenizer: str | None = None
    chat_template: str | None = None
    """The template itself, not its file."""
    policy: str | None = None


class AliasSettings(Struct, frozen=True):
    weights: dict[str, float]
    """By the name of a model or an adapter. Each is a *side* of the alias."""
    fallbacks: tuple[str, ...] = ()

    @property
    def sides(self) -> list[str]:
        """Those that get any traffic."""
        return [name for name, weight in self.weights.items() if weight]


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
    responses_mib: Annotated[float, Meta(ge=0, le=1e9)] = 128

    def body_bytes(self) -> int:
        """An operator who has raised `held_mib` has the memory for that."""
        mib = self.bodies_mib or (self.held_mib if self.held_mib > _HELD_MIB else None)
        return int(mib * 2**20) if mib else default_body_bytes()


class Settings(Struct, frozen=True):
    version: int = VERSION
    replicas: tuple[str, ...] = ()
    models: dict[str, ModelSettings] = {}
    aliases: dict[str, AliasSettings] = {}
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
