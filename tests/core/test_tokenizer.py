import subprocess
import sys

import pytest

LOAD_AT_ONCE = """
import sys
from concurrent.futures import ThreadPoolExecutor
from warmroute_core.tokenizer import Tokenizer
print(len(list(ThreadPoolExecutor(4).map(Tokenizer.load, [sys.argv[1]] * 4))))
"""


@pytest.mark.slow
def test_first_tokenizers_of_a_process_can_load_at_once(llama):
    result = subprocess.run([sys.executable, "-c", LOAD_AT_ONCE, llama], capture_output=True)
    assert result.stdout == b"4\n", result.stderr
