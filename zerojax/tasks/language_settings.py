"""Completes the built-in task's config with what the pretrained model and the tokenizer decide."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zerojax.checkpoint import checkpoint_steps, read_manifest
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.config import Config, load_config
from zerojax.config.families import NOISE
from zerojax.config.schema import ModelConfig, PreferenceConfig
from zerojax.data.dataset import has_pairs
from zerojax.errors import ConfigError, format_list
from zerojax.models import resolve
from zerojax.models.assets import ATTACHED, OTHER_TENSORS
from zerojax.models.conventions import read_pretrained
from zerojax.models.llama import check_length
from zerojax.models.preference import preference_loss
from zerojax.models.pretrained import other_tensors, with_stored_head
from zerojax.models.vocabulary import check_new_rows_train
from zerojax.tasks.language import LanguageTask


def resolve_language_task(
    config: Config, *, for_shapes_only: bool = False, for_training: bool = False
) -> tuple[Config, LanguageTask]:
    """The task of a trainer's config, and that config with what the pretrained model or the tokenizer decides.

    This may take a download. With `for_shapes_only`, a tokenizer is fetched only if the config names one. With
    `for_training`, the weights are fetched too if they decide whether the head is tied.
    """
    given, config = config.model, resolve(config)
    check_length(config.model, config.data.sequence_length, "data.sequence_length", "lower it")
    outputs = [folder for folder in (config.run.dir, config.checkpoint.dir, config.run.export) if folder]
    task = LanguageTask(config.model, config.data, config.eval, config.sample, config.seed, outputs)
    if _trains_on_pairs(config, outputs):
        task = dataclasses.replace(task, has_pairs=True, loss_fn=preference_loss(config.preference.beta))
        rates = [f"model.{key}" for key in NOISE if key in given.model_fields_set and getattr(given, key)]
        if rates := rates + ["model.lora.dropout"] * bool(given.lora and given.lora.dropout):
            warnings.warn(
                f"preference pairs train without dropout, so {format_list(rates)} has no effect", stacklevel=1
            )
    if config.data.tokenizer or not for_shapes_only:
        size, model = task.tokenizer.size, config.model
        # A model's own tokenizer may list tokens that it has no rows for, as Gemma 3's does for images.
        has_added_tokens = model.pretrained and config.data.tokenizer and size > model.vocab_size
        if has_added_tokens or "vocab_size" not in model.model_fields_set:
            config = load_config(config, {"model": {"vocab_size": size}})
    if for_training:
        config = _for_training(config, given, task)
    if for_training and (tokens := config.sample.tokens):
        prompt = len(task.tokenizer.encode(config.sample.prompt)) if config.sample.prompt else 1
        check_length(config.model, prompt + tokens, f"a prompt with sample.tokens {tokens}", "lower sample.tokens")
    task.model = config.model
    return config, task


def _trains_on_pairs(config: Config, outputs: list[str]) -> bool:
    """The data decides. If it cannot be read, as it need not be for a plan, a `preference` key does."""
    try:
        found = has_pairs(config.data, outputs)
    except ConfigError:
        return bool(config.preference.model_fields_set)
    if not found and config.preference.beta != PreferenceConfig().beta:
        raise ConfigError("preference.beta needs a data.path whose records have 'chosen' and 'rejected'; remove it")
    return found


def _for_training(config: Config, given: ModelConfig, task: LanguageTask) -> Config:
    """`config` with what the weights decide, which are a checkpoint's if there is one. Tells `task` where they are."""
    model, checkpoints = config.model, config.checkpoint.dir or str(Path(config.run.dir).expanduser() / "checkpoints")
    if not model.pretrained:
        return config
    if steps := checkpoint_steps(checkpoints):
        step = config.run.resume_from if config.run.resume_from in steps else None  # the newest may be damaged
        kept = _kept_on_resuming(model, given, read_manifest(checkpoints, step).config.get("model", {}))
        task.other_tensors = functools.partial(_attached_tensors, checkpoints)
        return config.model_copy(update={"model": model.model_copy(update=kept)})
    config = config.model_copy(update={"model": with_stored_head(model)})
    task.other_tensors = functools.partial(other_tensors, model)
    if config.data.tokenizer:  # the rows that only pad the vocabulary need no training
        used = config.model.model_copy(update={"vocab_size": task.tokenizer.size})
        check_new_rows_train(config.model_copy(update={"model": used}))
    return config


def _attached_tensors(checkpoints: str) -> bytes | None:
    return CheckpointReader.open_alone(checkpoints, None).attachments(ATTACHED).get(OTHER_TENSORS)


def _kept_on_resuming(model: ModelConfig, given: ModelConfig, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A run keeps its head, does not start to grow, and does not start to use the pretrained model's dropout."""
    assert model.pretrained
    kept = {"tie_embeddings": model.tie_embeddings and saved.get("tie_embeddings", True)}
    kept |= {key: 0.0 for key in NOISE if key not in given.model_fields_set and not saved.get(key)}
    size = saved.get("vocab_size", model.vocab_size)
    if size < model.vocab_size and size == read_pretrained(model)["vocab_size"]:
        warnings.warn(
            f"the run resumes with its vocabulary of {size} tokens; for {model.vocab_size}, use a new run.dir",
            stacklevel=4,
        )
        kept["vocab_size"] = size
    return kept
