"""Which of the CPU's fast paths a replica takes, and that it is right without them."""

import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.engines import chunked_logits, greedy, run, start_engine
from warmroute_replica.model.cpu import library
from warmroute_replica.model.cpu.attention import CpuAttention
from warmroute_replica.model.cpu.fused import FusedDecoder
from warmroute_replica.model.cpu.linear import PackedLinear

PROMPT = tiny.tokens(60, seed=0)
KERNELS = {"attention_kernel": True, "packed_weights": True}


def check_answer(engine, model):
    expected = tiny.stock_greedy(tiny.stock_model(model), PROMPT, 8)
    assert run(engine, [greedy(PROMPT, 8)]).answers == [expected]


@pytest.fixture
def no_library_yet(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "load_library", library.load_library.__wrapped__)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_path_that_suits_a_family_is_on(tiny_model, family, dtype):
    fused = {"fused_layers": True} if family in ("llama", "mistral", "qwen2", "qwen3") else {}
    assert start_engine(tiny_model(family), dtype=dtype, device="cpu").fast_paths == KERNELS | fused


@pytest.mark.parametrize(("compiler", "reason"), [("no-cc", "install gcc"), ("false", "failed")])
def test_without_a_compiler_it_says_so_and_runs_plain(
    llama, no_library_yet, monkeypatch, caplog, compiler, reason
):
    monkeypatch.setenv("CC", compiler)
    engine = start_engine(llama, device="cpu")
    assert engine.fast_paths == {"attention_kernel": False}
    assert reason in caplog.text
    check_answer(engine, llama)


@pytest.mark.slow
def test_kernels_are_compiled_once_for_later_starts(no_library_yet, tmp_path):
    library.load_library(torch.float32)
    [file] = (tmp_path / "warmroute/kernels").glob("*.so")
    built = file.stat()
    library.load_library(torch.float32)
    assert file.stat().st_mtime_ns == built.st_mtime_ns


@pytest.mark.slow
def test_library_that_was_cut_short_is_built_again(no_library_yet, tmp_path):
    library.load_library(torch.float32)
    [file] = (tmp_path / "warmroute/kernels").glob("*.so")
    whole = file.read_bytes()
    file.unlink()  # the loaded one must stay whole
    file.write_bytes(whole[:9000])
    library.load_library(torch.float32)
    assert file.stat().st_size == len(whole)


@pytest.mark.parametrize(
    ("family", "path", "kind", "method"),
    [
        ("llama", "attention_kernel", CpuAttention, "__call__"),
        ("llama", "packed_weights", PackedLinear, "forward"),
        ("gpt2", "packed_weights", PackedLinear, "forward"),
        ("llama", "fused_layers", FusedDecoder, "forward"),
    ],
)
def test_path_that_is_slightly_wrong_is_left_off(
    tiny_model, monkeypatch, family, path, kind, method
):
    right = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *arguments: right(*arguments) * 1.01)
    engine = start_engine(tiny_model(family), device="cpu")
    assert [name for name, is_on in engine.fast_paths.items() if not is_on] == [path]
    check_answer(engine, tiny_model(family))


@pytest.mark.parametrize(
    ("features", "saved_as", "chosen"),
    [
        ({"avx512_bf16": True}, "bfloat16", torch.bfloat16),
        ({"avx512_bf16": True}, "float32", torch.float32),
        ({}, "bfloat16", torch.float32),
    ],
)
def test_auto_is_bfloat16_if_processor_and_checkpoint_have_it(
    tmp_path, monkeypatch, features, saved_as, chosen
):
    model = tiny.save_model(tmp_path, "llama", dtype=saved_as)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert start_engine(model, dtype="auto", device="cpu").model.dtype == chosen


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.parametrize("features", [{}, {"amx_bf16": True}], ids=["vectors", "amx"])
@pytest.mark.lengthy
def test_bfloat16_logits_are_as_close_to_float32_as_the_stock_models(monkeypatch, features):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode(tiny.words(90, seed=0))
    with torch.no_grad():
        exact = tiny.stock_model(name)(torch.tensor([prompt])).logits[0]
        stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        stock_error = (stock(torch.tensor([prompt])).logits[0] - exact).norm()
    runner = start_engine(name, dtype="bfloat16", device="cpu").runner
    assert (chunked_logits(runner, prompt) - exact).norm() <= 1.5 * stock_error


def test_dummy_weights_need_no_files_and_are_the_same_on_every_replica(tmp_path):
    engines = [start_engine("tiny", load_format="dummy") for _ in range(2)]
    first, second = (run(engine, [greedy(PROMPT, 8)]).answers for engine in engines)
    assert first == second
    tiny.save_model(tmp_path, "qwen3")
    (tmp_path / "model.safetensors").unlink()
    assert run(start_engine(str(tmp_path), load_format="dummy"), [greedy(PROMPT, 8)]).answers[0]
