"""Random steps of attention, and their answers by the definition."""

from array import array

import torch

from warmroute_replica.model.batch import AttentionSpan
from warmroute_replica.model.store import KVStore


def random_spans(rng, block_size, sequences, longest):
    """Decoding and prefilling sequences, whose tables branch off each other's."""
    spans, row, unused = [], 0, list(range(sequences * (longest // block_size + 1)))
    rng.shuffle(unused)
    for _ in range(sequences):
        blocks = array("i")
        if spans and rng.random() < 0.7:
            parent = rng.choice(spans)
            full = parent.start // block_size
            blocks = parent.blocks[: rng.choice([full, rng.randint(0, full)])]
        start = rng.randint(len(blocks) * block_size, longest - 1)
        end = min(longest, start + rng.choice([1, 1, 1, 2, rng.randint(3, 70)]))
        while len(blocks) * block_size < end:
            blocks.append(unused.pop())
        spans.append(AttentionSpan(row, start, end, blocks))
        row += end - start
    return spans


def slots_of(span, block_size):
    return [span.blocks[at // block_size] * block_size + at % block_size for at in range(span.end)]


def attention_error(kernel, shape, spans, block_size, dtype, device):
    """The worst relative error of any token. Every slot that no sequence owns holds NaN."""
    generator = torch.Generator().manual_seed(0)

    def noise(count, heads):
        return torch.randn(count, heads, shape.head_size, generator=generator).to(device, dtype)

    blocks = max(max(span.blocks) for span in spans) + 1
    store = KVStore(shape, blocks, block_size, dtype, device)
    store.memory.fill_(torch.nan)
    for span in spans:
        for pool in store.layers[0]:
            pool[slots_of(span, block_size)[: span.start]] = noise(span.start, shape.kv_heads)
    tokens = sum(span.end - span.start for span in spans)
    query, *new = (noise(tokens, n) for n in (shape.heads, shape.kv_heads, shape.kv_heads))
    actual = kernel(store, spans)(0, query, *new).double()

    scale, window, softcap = shape.layers[0]
    errors = []
    for span in spans:
        rows = slice(span.row, span.row + span.end - span.start)
        keys, values = (pool[slots_of(span, block_size)] for pool in store.layers[0])
        assert torch.equal(keys[span.start :], new[0][rows])
        assert torch.equal(values[span.start :], new[1][rows])
        keys, values = (each.double().repeat_interleave(shape.group, 1) for each in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", query[rows].double(), keys) * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        distance = torch.arange(span.start, span.end)[:, None] - torch.arange(span.end)
        hidden = ((distance < 0) | (distance >= (window or span.end))).to(device)
        expected = torch.einsum(
            "hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), values
        )
        errors.append((actual[rows] - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2)))
    return float(torch.cat(errors).max())
