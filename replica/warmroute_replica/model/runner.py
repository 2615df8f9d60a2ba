"""One forward pass over a packed batch, with any mix of adapters."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from warmroute_replica.model.adapter import Adapter
from warmroute_replica.model.attention import Extent, KVStore, PagedBatch


@dataclass(frozen=True, slots=True)
class Work:
    """One sequence's share of a step."""

    tokens: list[int]
    start: int
    """The position of the first of `tokens`."""
    blocks: list[int]
    logit_rows: int
    """For how many of the last tokens logits are wanted."""
    adapter: Adapter | None = None


class ModelRunner:
    def __init__(self, model: Any, store: KVStore) -> None:
        self.model = model
        self._store = store

    @torch.inference_mode()
    def run(self, batch: list[Work]) -> list[Tensor]:
        """Write the batch's KV, and return each item's `[logit_rows, vocabulary]` logits."""
        # Items that share an adapter sit side by side, so it applies to one range of rows.
        order = sorted(range(len(batch)), key=lambda index: id(batch[index].adapter))
        tokens: list[int] = []
        positions: list[int] = []
        extents, wanted = [], {}
        adapter_rows: dict[Adapter, slice] = {}
        for index in order:
            work, first_row = batch[index], len(tokens)
            end = work.start + len(work.tokens)
            tokens += work.tokens
            positions += range(work.start, end)
            extents.append(Extent(work.start, end, work.blocks))
            wanted[index] = range(len(tokens) - work.logit_rows, len(tokens))
            if work.adapter:
                if work.adapter in adapter_rows:
                    first_row = adapter_rows[work.adapter].start
                adapter_rows[work.adapter] = slice(first_row, len(tokens))
        rows = list(itertools.chain.from_iterable(wanted[index] for index in range(len(batch))))

        device = self._store.device
        hooks = _apply_adapters(adapter_rows)
        try:
            logits = self.model(
                input_ids=torch.tensor([tokens], device=device),
                position_ids=torch.tensor([positions], device=device),
                logits_to_keep=torch.tensor(rows, dtype=torch.long, device=device),
                use_cache=False,
                attend=PagedBatch(self._store, extents).attend,
            ).logits
        finally:
            for hook in hooks:
                hook.remove()
        return list(logits[0].split([work.logit_rows for work in batch]))


def _apply_adapters(adapter_rows: dict[Adapter, slice]) -> list[torch.utils.hooks.RemovableHandle]:
    """Hook the layers that the adapters change. A batch with no adapter pays nothing."""

    def add_updates(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        for adapter, rows in adapter_rows.items():
            if update := adapter.updates.get(layer):
                change = inputs[0][..., rows, :] @ update.down @ update.up
                output[..., rows, :].add_(change, alpha=update.scale)

    layers = {layer for adapter in adapter_rows for layer in adapter.updates}
    return [layer.register_forward_hook(add_updates) for layer in layers]
