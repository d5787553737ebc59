"""Tokenises text into bytes, or with a Hugging Face tokenizer, as transformers would."""

import functools
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from zerojax.data import tokenizer_classes as classes
from zerojax.errors import ConfigError
from zerojax.files import hub

BYTES = "bytes"


class Tokenizer:
    """Converts between text and token ids.

    >>> Tokenizer("bytes").encode("hi")
    [104, 105]

    Args:
        name: a model's folder or its name on the Hugging Face hub, or `"bytes"` for one token per byte.
        eos_from_config: whether the model's `config.json` gives the end token if the tokenizer names none.

    Attributes:
        size: one more than the largest id.
        first: the ids that the tokenizer puts at the start of a document, such as a BOS token.
        bos: the id that starts a document, or None.
        eos: the id that ends a document, or None.
        special: the text of `bos_token`, `eos_token` and the like.
        templates: its chat templates by name, such as `default` and `tool_use`.
    """

    def __init__(self, name: str | os.PathLike[str] = BYTES, *, eos_from_config: bool = False) -> None:
        self.name = name = os.fspath(name)
        self._folder = None if name == BYTES else hub.fetch(name, [*hub.TOKENIZER, "config.json"])
        self._settings, config = self._json("tokenizer_config.json"), self._json("config.json")
        try:
            self._class, self.inner, self.special = self._build(config)
            self.templates = self._read_templates()
        except ConfigError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise ConfigError(
                f"cannot read the tokenizer of {name} ({error!r:.300}); fetch it again, or change data.tokenizer"
            ) from None
        eos, added = config.get("eos_token_id"), self.inner.get_added_tokens_decoder()
        if eos_from_config and "eos_token" not in self.special and isinstance(eos, int) and eos in added:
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
        return self.templates.get("default")

    @functools.cached_property
    def fingerprint(self) -> str:
        parts = (self.inner.to_str(), sorted(self.special.items()), self.inner.encode_special_tokens)
        return hashlib.sha256("".join(map(str, parts)).encode()).hexdigest()

    def save(self, folder: Path, config: Mapping[str, Any] | None = None) -> None:
        """Writes the files from which transformers loads this tokenizer, for a model with the config.json `config`."""
        settings, added = dict(self._settings), self.inner.get_added_tokens_decoder()
        if self._folder is None:
            settings = {"model_input_names": ["input_ids", "attention_mask"]}
        else:
            hub.copy_files(self._folder, hub.TOKENIZER, folder)
            listed = set(map(int, settings.get("added_tokens_decoder", added)))
            if classes.choose_class(settings, config or {}) == self._class and listed >= added.keys():
                return
        # Transformers would make something else of the files as they are, so they spell out the result.
        self.inner.save(str(folder / "tokenizer.json"))
        settings["tokenizer_class"] = f"{self._class}Fast"
        settings |= dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token")) | self.special
        settings["added_tokens_decoder"] = {
            index: {key: getattr(token, key) for key in ("content", *classes.FLAGS)} for index, token in added.items()
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")

    def replace_template(self, template: str) -> None:
        """Writes `template` into the tokenizer's own folder, for all chats, with or without tools."""
        assert self._folder
        named = self._folder / hub.TEMPLATES
        for name, text in self.templates.items():  # a template in a file hides all those in tokenizer_config.json
            file = named / f"{Path(name).name}.jinja"
            if name in ("default", "tool_use"):
                file.unlink(missing_ok=True)
            else:
                named.mkdir(exist_ok=True)
                file.write_text(text, "utf-8")
        (self._folder / "chat_template.json").unlink(missing_ok=True)
        (self._folder / "chat_template.jinja").write_text(template, "utf-8")

    def _build(self, config: Mapping[str, Any]) -> tuple[str, tokenizers.Tokenizer, dict[str, str]]:
        """Its class in transformers, the tokenizer itself, and its special tokens."""
        if self._folder is None:
            return classes.PLAIN, _byte_tokenizer(), {}
        settings, added_ids = self._settings, {}
        if "added_tokens_decoder" not in settings:  # which took the place of these two files
            settings = settings | self._json("special_tokens_map.json")
            added_ids = self._json("added_tokens.json")
        name = classes.choose_class(settings, config)
        stored = _read(self._folder, name)
        name = name if classes.fits(name, stored) else classes.PLAIN
        special = {role: token.content for role, token in classes.special_tokens(name, settings).items()}
        inner = classes.build(name, stored, settings, added_ids)
        if settings.get("add_bos_token") and "bos_token" in special and not (self._folder / "tokenizer.json").exists():
            bos = [(special["bos_token"], inner.token_to_id(special["bos_token"]))]
            inner.post_processor = tokenizers.processors.TemplateProcessing([bos[0][0], "$A"], special_tokens=bos)
        return name, inner, special

    def _read_templates(self) -> dict[str, str]:
        if self._folder is None:
            return {}
        files = {"default": default} if (default := self._folder / "chat_template.jinja").exists() else {}
        files |= {file.stem: file for file in self._folder.glob(f"{hub.TEMPLATES}/*.jinja")}
        if files:
            return {name: file.read_text("utf-8") for name, file in files.items()}
        listed = self._settings.get("chat_template") or {}
        if isinstance(listed, list):
            return {entry["name"]: entry["template"] for entry in listed}
        return {"default": listed} if isinstance(listed, str) else dict(listed)

    def _json(self, name: str) -> dict[str, Any]:
        return hub.read_json(self._folder / name) if self._folder and (self._folder / name).exists() else {}


def _read(folder: Path, class_name: str) -> tokenizers.Tokenizer:
    file, vocab, merges = (folder / name for name in ("tokenizer.json", "vocab.json", "merges.txt"))
    if file.exists():
        inner = tokenizers.Tokenizer.from_file(str(file))
    elif class_name in classes.BYTE_LEVEL and vocab.exists() and merges.exists():
        inner = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocab), str(merges)))
        inner.decoder = tokenizers.decoders.ByteLevel()
    else:
        raise ConfigError(
            f"cannot read the tokenizer {file}, which is missing; write it with AutoTokenizer's save_pretrained in "
            f"transformers, or set data.tokenizer to a model that has one, or to {BYTES}"
        )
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
