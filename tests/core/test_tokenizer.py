import json
import subprocess
import sys

import pytest
import transformers

from tests.support import tiny
from warmroute_core import pretrained
from warmroute_core.tokenizer import Tokenizer

TEXT = "the  river<|end|> é 123\n"
LOAD_AT_ONCE = f"""
import json, sys
from concurrent.futures import ThreadPoolExecutor
from warmroute_core.errors import StartupError
from warmroute_core.tokenizer import Tokenizer

def read(name):
    try:
        tokenizer = Tokenizer.load(name)
    except StartupError as error:
        return str(error)
    return [tokenizer.encode({TEXT!r}, add_special_tokens=True), tokenizer.control_text]

results = list(ThreadPoolExecutor(4).map(read, sys.argv[1:]))
print(json.dumps([*results, sorted({{"transformers", "numpy"}} & sys.modules.keys())]))
"""


@pytest.mark.slow
def test_tokenizers_are_those_of_transformers_which_stays_out_of_the_process(tmp_path):
    # One has no tokenizer.json, and is built by its class. The other has a setting outside it.
    older, splitting = tmp_path / "older", tmp_path / "splitting"
    stock = tiny.byte_level_tokenizer()
    stock.save_pretrained(splitting)
    config = json.loads((splitting / "tokenizer_config.json").read_text())
    config["split_special_tokens"] = True
    (splitting / "tokenizer_config.json").write_text(json.dumps(config))
    older.mkdir()
    stock.backend_tokenizer.model.save(str(older))
    (older / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')

    command = [sys.executable, "-c", LOAD_AT_ONCE, older, splitting, tmp_path]
    *loaded, error, imported = json.loads(subprocess.check_output(command))
    for folder, (tokens, control_text) in zip((older, splitting), loaded, strict=True):
        stock = transformers.AutoTokenizer.from_pretrained(folder)
        assert tokens == stock.encode(TEXT)
        assert control_text == f"{stock.chat_template} {stock.bos_token} {stock.eos_token}"
    assert error.startswith(f"Cannot load a tokenizer from '{tmp_path}'")
    assert imported == []


def test_tokenizer_that_no_subprocess_can_bring_is_loaded_in_the_process(llama, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    assert pretrained._load_apart(llama) is None
    stock = transformers.AutoTokenizer.from_pretrained(llama)
    assert Tokenizer.load(llama).encode(TEXT, add_special_tokens=True) == stock.encode(TEXT)
