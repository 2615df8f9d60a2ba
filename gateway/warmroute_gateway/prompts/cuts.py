"""Places where a text can be cut so that its pieces tokenise just as the whole does.

A tokenizer finds its added tokens first, and then treats the stretches between them separately.
So a cut before one is safe, provided that nothing can change whether or where it is found.
"""

import re
from typing import Any

from warmroute_core.tokenizer import Tokenizer

_MAX_MARKERS = 32


class Cutter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        added = list(tokenizer.backend.get_added_tokens_decoder().values())
        written = tokenizer.control_text
        markers = [
            token.content
            for token in added
            if token.content in written and _is_always_found(token, added)
        ]
        self._pattern = re.compile("|".join(map(re.escape, markers[:_MAX_MARKERS])) or "(?!)")

    def split(self, text: str) -> list[str]:
        """Pieces that join to `text`. Each but the first opens with an added token."""
        cuts = [match.start() for match in self._pattern.finditer(text, 1)]
        return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def _is_always_found(token: Any, added: list[Any]) -> bool:
    marker: str = token.content
    if token.lstrip or token.single_word or token.normalized:
        return False
    if re.match(r"[\w\s]", marker):  # its neighbour's `single_word` or `rstrip` could notice a cut
        return False
    for other in added:
        content, at = other.content, int(other is token) - 1
        while (at := content.find(marker[0], at + 1)) >= 0:
            overlap = content[at : at + len(marker)]
            # Where both start at one place, the longer is found.
            if marker.startswith(overlap) and (at or len(content) > len(marker)):
                return False
    return True
