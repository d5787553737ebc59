"""Tokenises text into bytes, or with a Hugging Face tokenizer that is read from its `tokenizer.json`."""

import functools
import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from zerojax import hub
from zerojax.errors import ConfigError

BYTES = "bytes"


class Tokenizer:
    """Converts between text and token ids.

    >>> Tokenizer("bytes").encode("hi")
    [104, 105]

    Args:
        name: a model's folder or its name on the Hugging Face hub, or `"bytes"` for one token per byte.
        eos_from_config: whether the model's `config.json` gives the end token if the tokenizer names none, as GPT-2's.

    Attributes:
        size: one more than the largest id.
        first: the ids that the tokenizer puts at the start of a document, such as a BOS token.
        bos: the id that starts a document, or None.
        eos: the id that ends a document, or None.
        special: the text of `bos_token`, `eos_token` and the like.
    """

    def __init__(self, name: str | os.PathLike[str] = BYTES, *, eos_from_config: bool = False) -> None:
        self.name = name = os.fspath(name)
        self._folder = None if name == BYTES else hub.fetch(name, hub.TOKENIZER)
        self.inner = _byte_tokenizer() if self._folder is None else _read(self._folder / "tokenizer.json")
        self._settings = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        named = {k: v.get("content") if isinstance(v, dict) else v for k, v in self._settings.items()}
        self.special = {key: text for key, text in named.items() if key.endswith("_token") and isinstance(text, str)}
        if eos_from_config and "eos_token" not in self.special and self._folder:
            eos = hub.read_json(hub.fetch(name, hub.CONFIGS) / "config.json").get("eos_token_id")
            if isinstance(eos, int) and eos in (added := self.inner.get_added_tokens_decoder()):
                self.special["eos_token"] = added[eos].content
        self.size = max(self.inner.get_vocab().values()) + 1
        self.eos = self.inner.token_to_id(self.special["eos_token"]) if "eos_token" in self.special else None
        probe = self.inner.encode("a")
        self.first: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        named_bos = self.inner.token_to_id(self.special["bos_token"]) if "bos_token" in self.special else None
        self.bos: int | None = self.first[0] if self.first else named_bos

    def encode(self, text: str) -> list[int]:
        """Returns the ids of `text`, preceded by those that start a document."""
        return self.first + self.encode_all([text])[0].tolist()

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the ids of each text, without adding special tokens."""
        if self._folder is None:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        return [np.array(e.ids, np.uint32) for e in self.inner.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(list(ids), skip_special_tokens=False)

    @property
    def chat_template(self) -> str | None:
        if self._folder and (file := self._folder / "chat_template.jinja").exists():
            return file.read_text("utf-8")
        template = self._settings.get("chat_template")
        return self.named_template("default") if isinstance(template, list) else template

    def named_template(self, name: str) -> str | None:
        """One of the chat templates of a tokenizer that lists several."""
        listed = self._settings.get("chat_template")
        entries = listed if isinstance(listed, list) else []
        return next((entry["template"] for entry in entries if entry["name"] == name), None)

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.inner.to_str()}{sorted(self.special.items())}".encode()).hexdigest()

    def save(self, folder: Path) -> None:
        """Writes the files from which transformers loads this tokenizer."""
        if self._folder is None:
            self.inner.save(str(folder / "tokenizer.json"))
            settings = {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "model_input_names": ["input_ids", "attention_mask"],
            }
            unset = dict.fromkeys(("unk_token", "eos_token", "pad_token"))  # otherwise Qwen's class adds its own
            (folder / "tokenizer_config.json").write_text(json.dumps(settings | unset, indent=2) + "\n")
        for name in hub.TOKENIZER:
            if self._folder and (self._folder / name).exists():
                shutil.copyfile(self._folder / name, folder / name)

    def _json(self, name: str) -> dict[str, Any]:
        return hub.read_json(self._folder / name) if self._folder and (self._folder / name).exists() else {}


def _read(file: Path) -> tokenizers.Tokenizer:
    try:
        inner = tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(
            f"cannot read the tokenizer {file} ({error}); set data.tokenizer to a model that has one, or to {BYTES}"
        ) from None
    inner.no_truncation()
    inner.no_padding()
    return inner


def _byte_tokenizer() -> tokenizers.Tokenizer:
    """Builds a tokenizer in which each byte's id is its value.

    `tokenizers` represents a printable byte by its own character, and the other bytes by characters from U+0100 on.
    """
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    others = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocab = {chr(byte) if chr(byte) in alphabet else next(others): byte for byte in range(256)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return inner
