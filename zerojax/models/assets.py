"""Writes the files that an export has beside its trained weights, and keeps in them all that its source had."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from zerojax.config.schema import ModelConfig
from zerojax.data import Tokenizer
from zerojax.errors import ConfigError
from zerojax.files import hub
from zerojax.models import conventions, foreign

ATTACHED = "export/"  # the prefix of these files among a checkpoint's attachments
OTHER_TENSORS = "other_tensors.safetensors"  # the source's tensors that are not the decoder's, such as a vision tower

_TOKEN_LISTS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")
# Older models have these in config.json, where transformers reads them only if there is no generation_config.json.
_GENERATION_KEYS = (
    *("bos_token_id", "pad_token_id", "eos_token_id", "forced_bos_token_id", "forced_eos_token_id", *_TOKEN_LISTS),
    *("max_length", "max_new_tokens", "min_length", "do_sample", "temperature", "top_k", "top_p", "typical_p"),
    *("num_beams", "early_stopping", "length_penalty", "repetition_penalty", "no_repeat_ngram_size"),
)
# The export has its own files of weights, and none of the source's code.
_NOT_EXPORTED = ("transformers_weights", "auto_map")


def write_assets(
    folder: Path,
    config: ModelConfig,
    length: int | None,
    *,
    tokenizer: Tokenizer | None = None,
    template: str | None = None,
    turn_ends: Sequence[int] = (),
    other_tensors: bytes | None = None,
) -> None:
    """Writes the configs and the tokenizer.

    Args:
        length: of the rows that the model was trained on. Only a pretrained model may omit it.
        tokenizer: takes the place of the pretrained model's.
        template: takes the place of the tokenizer's chat template.
        turn_ends: tokens to add to those at which generation stops.
        other_tensors: a safetensors file. With it, a multimodal model is exported whole.
    """
    source: dict[str, Any] = {}
    generation: dict[str, Any] = {}
    if config.pretrained:
        files = [*hub.PROCESSOR, *(() if tokenizer else hub.TOKENIZER)]
        origin = hub.fetch(config.pretrained, [*hub.CONFIGS, *files])
        hub.copy_files(origin, files, folder)
        source = hub.read_json(origin / "config.json")
        if (origin / "generation_config.json").exists():
            generation = hub.read_json(origin / "generation_config.json")
        if config.is_translated:
            settings = foreign.pretrained(config).config_json()
        else:
            settings = _updated(conventions.language_part(source), config, length)
    else:
        assert length
        settings = conventions.to_hugging_face(config, length)

    if tokenizer:
        tokenizer.save(folder, settings)
        translate = _translator(config.pretrained, tokenizer)
        settings, generation = (_for_tokenizer(part, tokenizer, translate) for part in (settings, generation))
    if turn_ends:
        generation = generation or {key: settings[key] for key in _GENERATION_KEYS if key in settings}
        known = generation.get("eos_token_id", settings.get("eos_token_id"))
        generation["eos_token_id"] = _with_ids(known, turn_ends)
        # Some converters and servers read only config.json.
        settings["eos_token_id"] = _with_ids(settings.get("eos_token_id"), turn_ends)
    if other_tensors:
        (folder / OTHER_TENSORS).write_bytes(other_tensors)
        settings = conventions.with_language_part(source, settings)
    settings = {key: value for key, value in settings.items() if key not in _NOT_EXPORTED}
    for name, contents in {"config.json": settings, "generation_config.json": generation}.items():
        if contents:
            (folder / name).write_text(json.dumps(contents, indent=2) + "\n")
    if template:
        Tokenizer(folder).replace_template(template)


def _updated(given: Mapping[str, Any], config: ModelConfig, length: int | None) -> dict[str, Any]:
    """A pretrained model's `config.json`, with what the run has changed."""
    settings = {**given, "vocab_size": config.vocab_size, "tie_word_embeddings": config.tie_embeddings}
    settings["architectures"] = [config.family.transformers_class]
    is_longer = bool(length and length > (settings.get("max_position_embeddings") or length))
    if config.rope_scaling and (is_longer or config.rope_scaling.name == "yarn"):
        # It may be new, or have options that follow from max_position_embeddings.
        replaced = ("rope_parameters", "original_max_position_embeddings")
        settings = {key: value for key, value in settings.items() if key not in replaced}
        settings |= conventions.rope_keys(config)
    if is_longer:
        settings["max_position_embeddings"] = length
    return settings


def _translator(pretrained: str | None, new: Tokenizer) -> Callable[[int], int | None]:
    """A function from a token's id in the pretrained model's tokenizer to its id in `new`, if that has the token."""
    try:
        old = Tokenizer(pretrained) if pretrained else None
    except ConfigError:  # it has none, which is a reason to name another
        old = None
    added = new.inner.get_added_tokens_decoder()

    def translate(index: int) -> int | None:
        text = old.inner.id_to_token(index) if old and index >= 0 else None
        if text is None:
            return index if index in added else None
        return new.inner.token_to_id(text)

    return translate


def _for_tokenizer(
    settings: Mapping[str, Any], tokenizer: Tokenizer, translate: Callable[[int], int | None]
) -> dict[str, Any]:
    """`settings` with the ids that its tokens have in `tokenizer`, and with that one's start and end tokens."""

    def translated(value: Any) -> Any:
        if not isinstance(value, list):
            return translate(value) if isinstance(value, int) else value
        return [item for item in map(translated, value) if item is not None] or None

    if not settings:
        return {}
    ids = {key: translated(value) for key, value in settings.items() if key.endswith(("_token_id", *_TOKEN_LISTS))}
    ids["bos_token_id"] = next(iter(tokenizer.first), ids.get("bos_token_id"))
    ids["eos_token_id"] = _with_ids(ids.get("eos_token_id"), [] if tokenizer.eos is None else [tokenizer.eos])
    return {**settings, **ids}


def _with_ids(known: Any, added: Sequence[int]) -> int | list[int] | None:
    """Adds ids to a setting of transformers that is null, one id or a list of them."""
    listed = known if isinstance(known, list) else [] if known is None else [known]
    ids = list(dict.fromkeys([*listed, *added]))
    return ids if len(ids) > 1 else next(iter(ids), None)
