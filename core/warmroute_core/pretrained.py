"""Has transformers make a model's tokenizer, and keeps only what it takes to use it.

Nothing else can make one as the engines do: transformers rebuilds the pipeline of many classes,
whatever tokenizer.json says, and converts the older kinds of file. But it takes 100 MiB that a
process never gets back. So one that has no other use for it leaves the work to a subprocess.
"""

import contextlib
import inspect
import logging
import os
import pickle
import subprocess
import sys
import threading
from typing import Any, NamedTuple, Self, cast

import tokenizers

from warmroute_core.errors import StartupError

log = logging.getLogger(__name__)

_SAMPLE = " A  sample, of 12345\n\n\twords: l'été, e\u0301, 日本語 🙂"
_importing = threading.Lock()
"""transformers swaps its module for a lazy one as it loads, which a second thread would miss."""


class Pretrained(NamedTuple):
    backend: Any
    """A `tokenizers.Tokenizer`."""
    chat_template: str | dict[str, str] | None
    """Some models have several, by name."""
    special_tokens: dict[str, Any]
    """By the names that templates use, such as `bos_token`."""
    eos_token_id: int | None
    longest_token_chars: int
    reserved_variables: frozenset[str]
    """Names that `apply_chat_template` would take for its own options."""

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        """From one of transformers' tokenizers."""
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        options = inspect.signature(tokenizer.apply_chat_template).parameters
        return cls(
            backend,
            tokenizer.chat_template,
            dict(tokenizer.special_tokens_map),
            tokenizer.eos_token_id,
            max(map(len, backend.get_vocab())),
            frozenset({*options, "messages", "conversations"}),
        )


class Parcel(NamedTuple):
    """A `Pretrained` on its way to another process."""

    rest: Pretrained
    backend_json: bytes
    splits_special_tokens: bool
    """The one setting that the JSON leaves out."""
    behaviour: object

    @classmethod
    def of(cls, pretrained: Pretrained) -> Self | None:
        """None if it has parts that are written in Python."""
        backend, rest = pretrained.backend, pretrained._replace(backend=None)
        try:
            text = backend.to_str().encode()
        except Exception:  # `tokenizers` raises nothing narrower
            return None
        return cls(rest, text, backend.encode_special_tokens, _behaviour(backend))

    def open(self) -> Pretrained | None:
        """None if it has not arrived as it left."""
        backend = tokenizers.Tokenizer.from_buffer(self.backend_json)
        backend.encode_special_tokens = self.splits_special_tokens
        is_same = _behaviour(backend) == self.behaviour
        return self.rest._replace(backend=backend) if is_same else None


def load_pretrained(name: str) -> Pretrained:
    """From a folder or a Hugging Face name. Blocks, and may download."""
    return ("transformers" not in sys.modules and _load_apart(name)) or _load_here(name)


def _load_here(name: str) -> Pretrained:
    with _importing:
        from transformers import AutoTokenizer

    try:
        pretrained = Pretrained.of(AutoTokenizer.from_pretrained(name, trust_remote_code=False))
        backend = pretrained.backend
        sample = backend.decode(backend.encode("a", add_special_tokens=False).ids)
    except Exception as error:
        raise StartupError(f"Cannot load a tokenizer from {name!r}: {error}") from error
    # Given a folder with a config and no tokenizer files, transformers makes an empty one.
    if not sample:
        raise StartupError(f"Cannot load a tokenizer from {name!r}: it has no vocabulary.")
    return pretrained


def _load_apart(name: str) -> Pretrained | None:
    """None if it cannot be had in that way."""
    try:
        parcel = _ask_subprocess(name)
    except (OSError, EOFError, pickle.UnpicklingError):
        return None
    if isinstance(parcel, str):
        raise StartupError(parcel)
    return parcel.open() if parcel else None


def _ask_subprocess(name: str) -> Parcel | str | None:
    """A string says why there is no such tokenizer."""
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()", name]
    pipe = subprocess.PIPE
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
    }
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True
    ) as process:
        assert process.stdout
        while isinstance(message := pickle.load(process.stdout), logging.LogRecord):
            log.log(message.levelno, "%s", message.getMessage())
    return cast("Parcel | str | None", message)


def _behaviour(backend: Any) -> object:
    added = backend.get_added_tokens_decoder()
    sample = _SAMPLE + _SAMPLE.join(token.content for _, token in sorted(added.items())[:16])
    return {id: repr(token) for id, token in added.items()}, backend.encode(sample).ids


def _serve() -> None:
    """The subprocess. Its log goes to the parent's, and it ends when the parent does."""
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(message: object) -> None:
        channel.write(pickle.dumps(message))
        channel.flush()

    class ToParent(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send(logging.makeLogRecord({"levelno": record.levelno, "msg": record.getMessage()}))

    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    sys.modules["torch"] = None  # type: ignore[assignment]  # it takes seconds, to no purpose
    from huggingface_hub.utils import logging as hub_logging
    from transformers.utils import logging as transformers_logging

    logging.captureWarnings(True)
    logging.getLogger().addHandler(ToParent())
    hub_logging.get_logger("huggingface_hub").handlers.clear()
    transformers_logging.disable_default_handler()
    transformers_logging.enable_propagation()
    with contextlib.suppress(Exception):  # the parent then tries for itself
        try:
            pretrained = _load_here(sys.argv[1])
        except StartupError as error:
            send(str(error))
        else:
            send(Parcel.of(pretrained))
    os._exit(0)
