"""The model's own tokenizer, read as data from a folder, the Hugging Face cache or the hub."""

import json
import os
import re
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec
from tokenizers import Tokenizer

from dryserve.errors import InputError
from dryserve.files import read_text

_HUB_ANSWERS_S = 3.0
_MOST_MIB = 256  # the largest tokenizers have about 35
_FILLER_WORDS = 2048
_FEWEST_FILLER_WORDS = 1000
_WORD = re.compile("[Ġ▁ ]([a-z]{3,8})")  # after a space, as byte-level and SentencePiece vocabularies spell one


class Unavailable(Exception):
    """Says why the model's own tokenizer cannot be used."""


class Files:
    """The files of a folder or of a repository on the hub."""

    def __init__(self, source: str, revision: str | None) -> None:
        is_path = os.path.isdir(os.path.expanduser(source)) or source.startswith((".", "~"))
        self._source = os.path.abspath(os.path.expanduser(source)) if is_path else source
        self._revision = revision

    def read(self, name: str) -> str | None:
        path = os.path.join(self._source, name) if os.path.isabs(self._source) else self._fetch(name)
        try:
            return read_file(path) if path and os.path.isfile(path) else None
        except InputError as error:
            raise Unavailable(str(error).removesuffix(".")) from None

    def read_object(self, name: str) -> dict[str, Any]:
        try:
            return msgspec.convert(json.loads(self.read(name) or "{}"), dict[str, Any])
        except (ValueError, RecursionError, msgspec.ValidationError):
            raise Unavailable(f"its {name} is not a JSON object") from None

    def _fetch(self, name: str) -> str | None:
        import huggingface_hub as hub

        try:
            cached = hub.try_to_load_from_cache(self._source, name, revision=self._revision)
            if cached is not None:
                return cached if isinstance(cached, str) else None  # the cache also knows what is absent
            if self._refusal is None:
                return str(hub.hf_hub_download(self._source, name, revision=self._revision))
            reason = self._refusal
        except Exception as error:  # the HTTP library under huggingface_hub has errors of its own
            reason = _reason(error)
        if name == "tokenizer.json":  # the others are optional
            raise Unavailable(reason)
        return None

    @cached_property
    def _refusal(self) -> str | None:
        """Asks once, in a thread: a download retries for long, and no timeout covers looking up a name."""
        import huggingface_hub as hub

        answers: list[str | None] = ["the Hugging Face hub did not answer"]

        def ask() -> None:
            try:
                hub.get_hf_file_metadata(hub.hf_hub_url(self._source, "tokenizer.json", revision=self._revision))
                answers.append(None)
            except Exception as error:
                answers.append(_reason(error))

        thread = threading.Thread(target=ask, daemon=True)
        thread.start()
        thread.join(_HUB_ANSWERS_S)
        return answers[-1]


def _reason(error: Exception) -> str:
    """Leaves out the library's message, which can quote the request with its token."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "it is gated: accept its licence and run `hf auth login`"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return "it has no tokenizer.json"
    if isinstance(error, errors.HfHubHTTPError | errors.HFValidationError):
        return "the Hugging Face hub does not give it"
    return "the Hugging Face hub could not be reached"


def read_file(path: str) -> str:
    return read_text(path, _MOST_MIB, "a tokenizer's file")


def _whole_text_tokenizer(source: str) -> Any:
    """Release 1 of `tokenizers` is over 20 times as fast, but Transformers and the engines need an earlier one."""
    tokenizer: Any = Tokenizer.from_str(source)
    if hasattr(tokenizer, "compile"):
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


class ModelTokenizer:
    def __init__(self, files: Files) -> None:
        source = files.read("tokenizer.json")
        if source is None:
            raise Unavailable("it has no tokenizer.json")
        try:
            self._tokenizer = _whole_text_tokenizer(source)
        except Exception:  # the library's errors have no class of their own
            raise Unavailable("its tokenizer.json is not one that `tokenizers` reads") from None
        vocabulary = self._tokenizer.get_vocab()
        self.vocab_size = max(vocabulary.values(), default=0) + 1
        self.ids = range(self.vocab_size)
        self.piece = self._filler(vocabulary)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        whole = text.encode(errors="replace").decode()  # the library refuses half a surrogate pair
        # As a batch, for which every release lets other threads run.
        ids: list[int] = self._tokenizer.encode_batch([whole], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def _filler(self, vocabulary: dict[str, int]) -> dict[int, str]:
        """The commonest words that are one token each. Tokenizers cut at spaces, so any order of them holds."""
        piece: dict[int, str] = {}
        for token, spelling in sorted((token, spelling) for spelling, token in vocabulary.items()):
            if (word := _WORD.fullmatch(spelling)) and self.encode(f" {word[1]}" * 2, False)[-2:] == [token, token]:
                piece[token] = " " + word[1]
                if len(piece) == _FILLER_WORDS:
                    break
        in_a_row = self.encode("".join(piece.values()), False)[-len(piece) :]
        if len(piece) < _FEWEST_FILLER_WORDS or in_a_row != list(piece):
            raise Unavailable("its vocabulary has too few whole words to write answers with")
        return piece
