"""Remembered tokenisation gives exactly the keys of the tokenizer's own ids."""

import random
from unittest import mock

import pytest
import transformers
from tokenizers import AddedToken

from tests.support import tiny
from warmroute_core.chain import HashChain, pack
from warmroute_core.pretrained import Pretrained
from warmroute_core.scope import Scope
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.prompts.hasher import PromptHasher
from warmroute_gateway.prompts.piece_cache import PieceCache, Trail
from warmroute_gateway.prompts.reader import PromptReader
from warmroute_gateway.prompts.word_cache import WordCache

pytestmark = pytest.mark.usefixtures("allowance")

SCOPE = Scope("m")
FRAGMENTS = [
    *tiny.WORDS[:8],
    *tiny.SPECIAL,
    *("<|im_start|>", "<|im_end|>", "<|", "|>", "<", "x<|sta", "start|>", "<|end|>!"),
    *(" ", "  ", "\n", "\n\n", "\t", "日本語", "🙂", "é", "123", "'s", "▁"),
    *(" the river", " of", "s ", " e\u0301"),
    *(". (a", "1 23", "a 's", " <|end|> x", "\x04", "x \n y", "? -"),
    *("\n a", " the", " 7", "\n\n The"),
]


def with_awkward_tokens():
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens([AddedToken("x<|sta", normalized=False)])
    tokenizer.add_tokens([AddedToken("<|end|>!", normalized=False, lstrip=True)])
    return tokenizer


def with_stripping_markers():
    tokenizer = tiny.sentencepiece_tokenizer()
    marker = {"special": True, "normalized": False}
    markers = [AddedToken("<L>", lstrip=True, **marker), AddedToken("<R>", rstrip=True, **marker)]
    tokenizer.add_tokens(markers)
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("<|start|>", " <L> <R> <|start|>")
    return tokenizer


def smollm():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def make_reader(pretrained):
    chain = HashChain(3)
    reader = PromptReader(chain)
    reader.hasher = pretrained and PromptHasher(Tokenizer(Pretrained.of(pretrained)), chain)
    return reader, lambda ids: (chain.extend(chain.start(SCOPE), pack(ids))[0], len(ids))


@pytest.mark.parametrize(
    "make_tokenizer",
    [
        tiny.byte_level_tokenizer,
        tiny.sentencepiece_tokenizer,
        with_awkward_tokens,
        with_stripping_markers,
        pytest.param(smollm, marks=pytest.mark.real_model),
    ],
)
@pytest.mark.parametrize("piece_chars", [3, 2048])
async def test_keys_equal_those_of_the_whole_text(make_tokenizer, piece_chars, monkeypatch):
    monkeypatch.setattr("warmroute_gateway.prompts.splitter._PIECE_CHARS", piece_chars)
    monkeypatch.setattr("warmroute_gateway.prompts.hasher._FIRST_TAIL_CHARS", 16)
    pretrained, rng = make_tokenizer(), random.Random(0)
    reader, expected = make_reader(pretrained)
    chats = [[]]
    for _ in range(300):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 12)))
        messages = [
            *rng.choice(chats),
            {"role": rng.choice(["user", "assistant"]), "content": text},
        ]
        chats.append(messages)
        prompt = await reader.read_chat({"messages": messages}, SCOPE)
        ids = pretrained.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert (prompt.keys, prompt.length) == expected(ids)

        plain = "".join(message["content"] for message in messages)
        prompt = await reader.read_completion({"prompt": plain}, SCOPE)
        assert (prompt.keys, prompt.length) == expected(pretrained.encode(plain))


async def test_next_turn_tokenises_only_its_new_text_and_only_in_its_own_scope():
    reader, _ = make_reader(tiny.byte_level_tokenizer())
    messages = [{"role": "user", "content": tiny.words(5000, seed=0)}]
    await reader.read_chat({"messages": messages}, SCOPE)
    messages += [{"role": "assistant", "content": "yes"}, {"role": "user", "content": "why"}]

    async def tokenised_chars(scope):
        tokenizer = reader.hasher.tokenizer
        with mock.patch.object(tokenizer, "encode_each", wraps=tokenizer.encode_each) as encode:
            await reader.read_chat({"messages": messages}, scope)
        return sum(map(len, encode.call_args.args[0]))

    assert await tokenised_chars(SCOPE) < 100
    assert await tokenised_chars(Scope("m", salt="other")) > 20_000


async def test_next_turn_looks_up_only_its_last_pieces_and_reads_as_if_afresh():
    reader, _ = make_reader(pretrained := tiny.byte_level_tokenizer())
    messages = [{"role": "user", "content": f"é {tiny.words(40, seed)}"} for seed in range(200)]
    await reader.read_chat({"messages": messages[:-2]}, SCOPE)
    pieces = reader.hasher.pieces
    with mock.patch.object(pieces, "recall", wraps=pieces.recall) as recall:
        prompt = await reader.read_chat({"messages": messages}, SCOPE)
    assert recall.call_count < 25
    reader.hasher = PromptHasher(Tokenizer(Pretrained.of(pretrained)), pieces.chain)
    afresh = await reader.read_chat({"messages": messages}, SCOPE)
    assert prompt._replace(recalled_bytes=0) == afresh
    assert len(prompt.text) - 600 < prompt.recalled_bytes < len(prompt.text) - 400


async def test_chat_that_had_to_be_cut_inside_a_word_stays_inexact(monkeypatch):
    monkeypatch.setattr("warmroute_gateway.prompts.hasher.LONGEST_PIECE_CHARS", 100)
    monkeypatch.setattr("warmroute_gateway.prompts.hasher._FIRST_TAIL_CHARS", 32)
    reader, _ = make_reader(tiny.byte_level_tokenizer())
    messages = [{"role": "user", "content": "river" * 50}]
    for _ in range(6):
        assert not (await reader.read_chat({"messages": messages}, SCOPE)).exact
        messages.append({"role": "user", "content": "why"})


async def test_plain_text_that_grows_is_not_tokenised_again():
    reader, _ = make_reader(tiny.byte_level_tokenizer())
    text, tokenizer = tiny.words(5000, seed=0), reader.hasher.tokenizer
    await reader.read_completion({"prompt": text}, SCOPE)
    with mock.patch.object(tokenizer, "encode_each", wraps=tokenizer.encode_each) as encode:
        await reader.read_completion({"prompt": text + " and more"}, SCOPE)
    assert sum(map(len, encode.call_args.args[0])) < 2100


def test_memory_keeps_to_its_budget_and_stays_right_with_holes():
    chain, rng = HashChain(2), random.Random(0)
    memory, start = PieceCache(chain, budget_bytes=5000), chain.start(SCOPE)
    for _ in range(500):
        texts = rng.choices(["abc", "defgh", "abcdefgh"], k=rng.randint(1, 8))
        trail, skipped = Trail(memory, start), rng.randint(1, len(texts))
        rest = texts[skipped:] if trail.skip("".join(texts[:skipped]).encode()) else texts
        trail.complete([pack(list(text.encode())) for text in trail.look_up(rest)])
        keys = [key for piece in trail.pieces for key in piece.keys]
        assert keys == chain.extend(start, pack(list("".join(texts).encode())))[0]
        assert 0 < memory.size_bytes <= 5000


async def test_without_a_tokenizer_a_chat_still_extends_its_own_keys():
    reader, _ = make_reader(None)
    messages = [{"role": "user", "content": tiny.words(100, seed=0)}]
    first = await reader.read_chat({"messages": messages}, SCOPE)
    second = await reader.read_chat({"messages": messages * 2}, SCOPE)
    assert not first.exact
    assert second.keys[: len(first.keys) - 1] == first.keys[:-1] != []


def test_known_words_are_not_tokenised_again_and_few_are_kept(monkeypatch):
    monkeypatch.setattr("warmroute_gateway.prompts.word_cache._MAX_WORDS", 100)
    tokenizer = Tokenizer(Pretrained.of(tiny.byte_level_tokenizer()))
    words = WordCache.if_exact(tokenizer)
    words.encode("the river, the stone")
    with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
        words.encode("the stone light river, cold")
    assert encode.call_args.args == (" light cold",)
    words.encode(" ".join(map(str, range(1000))))
    assert len(words._known) <= 100
    assert WordCache.if_exact(Tokenizer(Pretrained.of(tiny.sentencepiece_tokenizer()))) is None
