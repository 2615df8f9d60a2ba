"""Finds text that has been seen lately behind another prefix, and where the two prompts part.

One changed character shifts every later block, so blocks cannot show this. The text is cut at
places that depend on the last few bytes alone, and the pieces are remembered by their digests.
"""

import itertools
import operator
import re
from typing import NamedTuple

import xxhash

from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.recent import GenerationalMap

_MIXER, _MIXER_BYTES = 0x9E3779B97F4A7C15F39CC0605CEDC835, 16
"""Each byte of a text times this depends on the 16 bytes up to it: a rolling hash at C speed."""
_MIN_PIECE_BYTES = 64
_PIECE = re.compile(rb".{%d}[^\x2a\xd5]*+.|.*" % _MIN_PIECE_BYTES, re.DOTALL)
"""Of the mixed bytes. One in 128 ends a piece, so pieces average about 200. The unfinished rest
must match too, or it would be searched again from each of its bytes."""
_RUN_UP_BYTES = 512
"""Read before the new text, so that its cuts fall into step with those of the whole text."""
_SAMPLE_BYTES, _MAX_SAMPLES = 1024, 256
_TOKENS_PER_DIGEST = 10
_LEAST_DIGESTS, _MOST_DIGESTS = 100_000, 1_000_000


class Change(NamedTuple):
    moved_bytes: int
    """Of text that has been seen, but not behind this prefix."""
    diverges_at: int
    """Where the text leaves every earlier one."""
    is_exact: bool
    """If not, that can be a piece early. It takes a second prompt that parts there."""


class ChangeDetector:
    def __init__(self) -> None:
        self._digests: GenerationalMap[bool] = GenerationalMap()
        """Two for each piece: of its own bytes, and of all the text up to its end."""
        self._samples: dict[int, bytes] = {}
        """The text that followed each recent divergence, by the digest of what came before."""

    def examine(self, prompt: Prompt, seen_bytes: int, capacity_tokens: int) -> Change | None:
        """Remember a prompt's text from about `seen_bytes` on, and say if any of it has moved."""
        text, seed, has = prompt.text, hash(prompt.scope) % 2**64, self._digests.has
        start = max(0, seen_bytes - _RUN_UP_BYTES)
        so_far = xxhash.xxh3_64(memoryview(text)[:start], seed)
        digests: list[int] = []
        moved_bytes, same_bytes = 0, seen_bytes
        for begin, end in itertools.pairwise(_cuts(text, start)):
            so_far.update(piece := text[begin:end])
            alone, in_place = xxhash.xxh3_64_intdigest(piece, seed), so_far.intdigest()
            digests += (alone, in_place)
            if end <= seen_bytes:
                continue
            if has(in_place):
                moved_bytes, same_bytes = 0, end
            elif has(alone):
                moved_bytes += end - begin
        kept = min(_MOST_DIGESTS, max(_LEAST_DIGESTS, capacity_tokens // _TOKENS_PER_DIGEST))
        self._digests.put(digests, True, kept)
        if not moved_bytes:
            return None
        return Change(moved_bytes, *self._divergence(text, same_bytes, seed))

    def _divergence(self, text: bytes, same_bytes: int, seed: int) -> tuple[int, bool]:
        """Compare with the last prompt that parted within the same piece."""
        place = xxhash.xxh3_64_intdigest(memoryview(text)[:same_bytes], seed)
        earlier = self._samples.pop(place, b"")
        sample = self._samples[place] = text[same_bytes : same_bytes + _SAMPLE_BYTES]
        if len(self._samples) > _MAX_SAMPLES:
            del self._samples[next(iter(self._samples))]
        if earlier in (b"", sample):
            return same_bytes, False
        alike = itertools.takewhile(bool, map(operator.eq, earlier, sample))
        return same_bytes + sum(alike), True


def _cuts(text: bytes, start: int) -> list[int]:
    """The ends of the whole pieces from `start` on, after `start` itself."""
    size = len(text) - start
    product = int.from_bytes(memoryview(text)[start:], "little") * _MIXER
    mixed = product.to_bytes(size + _MIXER_BYTES, "little")
    cuts = itertools.accumulate(map(len, _PIECE.findall(mixed, 0, size)), initial=start)
    return [cut for cut in cuts if cut < len(text)]
