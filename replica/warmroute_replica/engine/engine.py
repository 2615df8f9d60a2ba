"""The engine: a scheduler, a model, and the answers in progress. One thread drives it."""

import logging
from dataclasses import dataclass, field

import torch

from warmroute_core.chain import BLOCK_HASHES, HashChain
from warmroute_core.errors import StartupError
from warmroute_core.tokenizer import Tokenizer
from warmroute_replica.cache.manager import CacheManager
from warmroute_replica.config import ReplicaConfig
from warmroute_replica.engine.generation import Generation, Output, Task
from warmroute_replica.engine.scheduler import Chunk, Scheduler, Sequence, StepLimits
from warmroute_replica.engine.text import Vocabulary
from warmroute_replica.host import usable_cores
from warmroute_replica.model.adapter import Adapter
from warmroute_replica.model.admission import position_limit
from warmroute_replica.model.attention import KVStore
from warmroute_replica.model.loader import load_model, pool_blocks
from warmroute_replica.model.runner import ModelRunner

log = logging.getLogger(__name__)

_STEP_TOKENS = {"cpu": 512, "cuda": 2048}


@dataclass(slots=True)
class StepReport:
    outputs: list[Output] = field(default_factory=list)
    admitted: list[Generation] = field(default_factory=list)
    failed: list[Generation] = field(default_factory=list)
    preemptions: int = 0
    prefill_tokens: int = 0


class Engine:
    def __init__(self, config: ReplicaConfig) -> None:
        """Load the model. Blocks, and raises `StartupError` with the reason if it cannot."""
        torch.set_num_threads(config.threads or usable_cores())
        loaded = load_model(config)
        self.model = model = loaded.model
        self.vocabulary = Vocabulary(Tokenizer.load(config.model, config.chat_template))
        blocks = pool_blocks(config, loaded)
        self.max_model_len = _context_limit(config, position_limit(model.config), blocks)
        try:
            store = KVStore(loaded.kv_shape, blocks, config.block_size, model.dtype, model.device)
        except (MemoryError, ValueError, torch.OutOfMemoryError) as error:
            message = f"A KV pool of {blocks:,} blocks does not fit. Lower --kv-blocks: {error}"
            raise StartupError(message) from error
        self._runner = ModelRunner(model, store)
        chain = HashChain(config.block_size, BLOCK_HASHES[config.prefix_caching_hash_algo])
        self.cache = CacheManager(blocks, chain, prefix_caching=config.enable_prefix_caching)
        step_tokens = config.max_num_batched_tokens or _STEP_TOKENS[model.device.type]
        limits = StepLimits(step_tokens, config.max_num_seqs, config.max_loras)
        self.scheduler = Scheduler(self.cache, limits)
        self._generations: dict[Sequence, Generation] = {}

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    def prepare(self, task: Task, choice: int = 0) -> Generation:
        """An answer that is ready for `add`. Any thread may call this."""
        return Generation(task, choice, self.vocabulary, self.model.device)

    def add(self, generation: Generation) -> None:
        self._generations[generation.sequence] = generation
        self.scheduler.add(generation.sequence)

    def remove(self, generation: Generation) -> None:
        """Stop an answer. Does nothing if it has already ended."""
        if self._generations.pop(generation.sequence, None):
            self.scheduler.remove(generation.sequence)

    def retire_older_weights(self, adapter: Adapter) -> None:
        """Drop what other weights cached under this name: gateways know adapters by name alone."""
        self.scheduler.retire(
            lambda scope: scope.adapter == adapter.name and scope.adapter_digest != adapter.digest
        )

    def step(self) -> StepReport:
        """Run the model once. If that fails, its batch fails and the engine goes on."""
        plan = self.scheduler.plan()
        batch = [(self._generations[chunk.sequence], chunk) for chunk in plan.chunks]
        admitted = [self._generations[sequence] for sequence in plan.admitted]
        report = StepReport(admitted=admitted, preemptions=plan.preemptions)
        report.prefill_tokens = sum(
            max(0, min(chunk.end, chunk.sequence.prompt_tokens) - chunk.start)
            for chunk in plan.chunks
        )
        try:
            report.outputs = self._run(batch) if batch else []
        except Exception:
            log.exception("A step failed, and with it %d sequences", len(batch))
            if self.model.device.type == "cuda":
                torch.cuda.synchronize()  # raises again if the GPU is lost for good
            report.failed = [generation for generation, _ in batch]
        finished = [output.generation for output in report.outputs if output.finish_reason]
        for generation in (*finished, *report.failed):
            self.remove(generation)
        return report

    @torch.inference_mode()
    def _run(self, batch: list[tuple[Generation, Chunk]]) -> list[Output]:
        all_logits = self._runner.run([generation.work(chunk) for generation, chunk in batch])
        due = []
        for (generation, chunk), logits in zip(batch, all_logits, strict=True):
            generation.score_prompt(chunk, logits)
            if self.scheduler.complete(chunk):
                due.append((generation, logits[-1]))
        if not due:
            return []
        tokens = torch.stack([generation.sample(logits) for generation, logits in due]).tolist()
        return [
            generation.accept(token, logits)
            for (generation, logits), token in zip(due, tokens, strict=True)
        ]


def _context_limit(config: ReplicaConfig, model_limit: int | None, blocks: int) -> int:
    pool_limit = blocks * config.block_size
    if model_limit and config.max_model_len and config.max_model_len > model_limit:
        raise StartupError(
            f"--max-model-len is {config.max_model_len:,}, but {config.model} can only be served "
            f"up to {model_limit:,} tokens."
        )
    wanted = config.max_model_len or model_limit or pool_limit
    if pool_limit < wanted:
        log.warning(
            "The KV pool limits the context to %d tokens, not %d. Raise --kv-blocks for more.",
            pool_limit,
            wanted,
        )
    return min(wanted, pool_limit)
