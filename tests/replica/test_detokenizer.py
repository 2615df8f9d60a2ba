import random
from unittest import mock

import pytest

from tests.support import tiny
from warmroute_core.pretrained import Pretrained
from warmroute_core.tokenizer import Tokenizer
from warmroute_replica.output.detokenizer import Detokenizer, StopChecker, Vocabulary


@pytest.fixture(params=[tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer], scope="module")
def vocabulary(request):
    return Vocabulary(Tokenizer(Pretrained.of(request.param())))


def encode(vocabulary, text):
    return vocabulary.tokenizer.encode(text, add_special_tokens=False)


def pieces(vocabulary, tokens, opens_text=True):
    detokenizer = Detokenizer(vocabulary, opens_text=opens_text, skip_special_tokens=True)
    return [detokenizer.add(token) for token in tokens]


def test_characters_split_over_tokens_are_sent_whole(vocabulary):
    text = "the 日本語 river 🙂🙂 café<|end|> stone"
    sent = pieces(vocabulary, encode(vocabulary, text))
    assert "".join(sent) == text.replace("<|end|>", "")
    assert "🙂" in sent


def test_completion_keeps_the_space_before_its_first_word(vocabulary):
    tokens = encode(vocabulary, "the river stone")[len(encode(vocabulary, "the")) :]
    assert "".join(pieces(vocabulary, tokens, opens_text=False)) == " river stone"


def test_unfinished_last_character_is_not_sent(vocabulary):
    assert "".join(pieces(vocabulary, encode(vocabulary, "the 🙂")[:-1])) == "the "


def test_invalid_bytes_are_marked_and_hold_nothing_up(vocabulary):
    stray = encode(vocabulary, "日")[-1:]
    text = "".join(pieces(vocabulary, stray + encode(vocabulary, "the river"), opens_text=False))
    assert text.replace(" ", "") == "\ufffdtheriver"


def test_token_bytes_add_up_to_the_text(vocabulary):
    data = b"".join(map(vocabulary.bytes_of, encode(vocabulary, "the 日本 river🙂")))
    assert data.decode().lstrip() == "the 日本 river🙂"


@pytest.mark.parametrize("include_stop", [False, True])
def test_stop_strings_give_the_same_text_however_it_is_cut(include_stop):
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=20))
        stops = tuple("".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(2))
        expected = text
        for end in range(len(text) + 1):
            if found := [stop for stop in stops if text[:end].endswith(stop)]:
                expected = text[: end if include_stop else end - max(map(len, found))]
                break
        scanner, sent, at = StopChecker(stops, include_stop=include_stop), "", 0
        while at < len(text) and scanner.found is None:
            size = rng.randint(0, 4)
            sent, at = sent + scanner.add(text[at : at + size]), at + size
        assert sent + scanner.flush() == expected


def test_endless_invalid_bytes_are_not_all_spelt_again_for_each_token(vocabulary):
    tokens = encode(vocabulary, "日")[-1:] * 500 + encode(vocabulary, "the 日本")
    with mock.patch.object(vocabulary, "spell", wraps=vocabulary.spell) as spell:
        text = "".join(pieces(vocabulary, tokens, opens_text=False))
    assert text == vocabulary.spell(tokens)
    assert max(len(call.args[0]) for call in spell.call_args_list) <= 32


def test_long_run_of_broken_characters_gives_what_spelling_it_whole_does(vocabulary, monkeypatch):
    rng, stray = random.Random(0), encode(vocabulary, "日🙂é")[-9:]
    choices = [*stray * 8, *encode(vocabulary, "the<|end|>")]
    answers = [rng.choices(choices, k=200) for _ in range(200)]
    sent = [pieces(vocabulary, each) for each in answers]
    monkeypatch.setattr("warmroute_replica.output.detokenizer._MAX_PENDING_TOKENS", 1000)
    assert sent == [pieces(vocabulary, each) for each in answers]
