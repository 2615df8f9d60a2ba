"""A replica's settings. Importing this needs no torch."""

from dataclasses import dataclass
from typing import Literal

from warmroute_replica.shapes import SHAPES, shape_folder

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOAD_FORMATS = ("auto", "dummy")


@dataclass(frozen=True, slots=True)
class ReplicaConfig:
    """Each field is the option of the same name, and its default is the option's."""

    model: str
    served_model_name: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    load_format: str = "auto"
    enforce_eager: bool = False
    threads: int | None = None
    block_size: int = 16
    kv_blocks: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float = 0.9
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int = 256
    max_num_queued_reqs: int = 4096
    lora: tuple[tuple[str, str], ...] = ()
    """Each adapter's name and folder."""
    max_loras: int = 8
    enable_prefix_caching: bool = True
    prefix_caching_hash_algo: str = "xxhash"
    host_cache_gib: float | Literal["auto"] = "auto"
    host_sharers: int | None = None
    """The replicas on this machine, where `up` has started them."""
    disk_cache: str | None = None
    disk_cache_gib: float = 10
    max_retention_share: float = 0.5
    scheduling_policy: str = "cheapest"
    tool_call_parser: str = "auto"
    chat_template: str | None = None
    """The template itself, not its file."""
    secret: str | None = None
    otlp_traces_endpoint: str | None = None

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def source(self) -> str:
        """The name or folder that holds the model's config and tokenizer."""
        is_built_in = self.load_format == "dummy" and self.model in SHAPES
        return shape_folder(self.model) if is_built_in else self.model
