"""Hands transformers' attention layers to ours.

A step's sequences are packed into one row of tokens. The model is called with `attend=`, an
argument that it passes down to each attention layer.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "warmroute_paged"

Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""One step's: given a layer's number, queries, keys and values, it stores the last two and attends.

Every tensor is `[tokens, heads, size]`.
"""


def call_model(
    model: Any, attend: Callable[..., Tensor], tokens: Tensor, positions: Tensor, rows: Tensor
) -> Tensor:
    """The logits of `rows`. `attend` gets a layer's module, its tensors and its own arguments."""
    logits: Tensor = model(
        input_ids=tokens[None],
        position_ids=positions[None],
        logits_to_keep=rows,
        use_cache=False,
        attend=attend,
    ).logits
    return logits[0]


def _hook(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Callable[..., Tensor],
    **arguments: Any,
) -> tuple[Tensor, None]:
    """From `[1, heads, tokens, size]` to `[1, tokens, heads, size]`."""
    by_token = [each[0].transpose(0, 1) for each in (query, key, value)]
    return attend(module, *by_token, attention_mask=attention_mask, **arguments)[None], None


AttentionInterface.register(IMPLEMENTATION, _hook)
