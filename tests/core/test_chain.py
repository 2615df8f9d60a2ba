import itertools
import random

import pytest

from warmroute_core.chain import BLOCK_HASHES, HashChain, pack
from warmroute_core.scope import Scope


@pytest.fixture(params=BLOCK_HASHES)
def chain(request):
    return HashChain(4, BLOCK_HASHES[request.param])


def keys(chain, tokens):
    return chain.extend(chain.start(Scope("m")), pack(tokens))[0]


def test_only_full_blocks_have_keys(chain):
    assert [len(keys(chain, range(length))) for length in (0, 3, 4, 7, 8)] == [0, 0, 1, 1, 2]


def test_key_stands_for_its_block_and_everything_before_it(chain):
    original, changed = keys(chain, range(12)), keys(chain, [0, 1, 2, 3, 99, *range(5, 12)])
    assert [a == b for a, b in zip(original, changed, strict=True)] == [True, False, False]


def test_chain_can_be_carried_on_from_anywhere(chain):
    rng, tokens = random.Random(0), list(range(50))
    for _ in range(50):
        link, found = chain.start(Scope("m")), []
        for start, end in itertools.pairwise([0, *sorted(rng.choices(range(51), k=6)), 50]):
            new, link = chain.extend(link, pack(tokens[start:end]))
            found += new
        assert found == keys(chain, tokens)


def test_no_two_scopes_share_a_root(chain):
    parts = [None, "", "a", "b", "ab", "s1:a", "1:a"]
    scopes = [Scope(*each) for each in itertools.product(["m", "ma"], parts, parts, parts)]
    assert len({chain.start(scope) for scope in scopes}) == len(scopes)


def test_keys_differ_between_chains():
    assert keys(HashChain(4), range(4)) != keys(HashChain(4), range(4))
