"""Completes the built-in task's config with what the pretrained model and the tokenizer decide."""

import warnings
from pathlib import Path
from typing import Any

from zerojax.checkpoint import checkpoint_steps, read_manifest
from zerojax.config import Config, load_config
from zerojax.models import resolve
from zerojax.models.conventions import read_pretrained
from zerojax.models.llama import check_length
from zerojax.models.pretrained import with_stored_head
from zerojax.models.vocabulary import warn_of_frozen_rows
from zerojax.tasks.language import LanguageTask


def resolve_language_task(
    config: Config, *, for_shapes_only: bool = False, for_training: bool = False
) -> tuple[Config, LanguageTask]:
    """The task of a trainer's config, and that config with what the pretrained model or the tokenizer decides.

    This may take a download. With `for_shapes_only`, a tokenizer is fetched only if the config names one. With
    `for_training`, the weights are fetched too if they decide whether the head is tied.
    """
    config = resolve(config)
    check_length(config.model, config.data.sequence_length, "data.sequence_length", "lower it")
    outputs = [folder for folder in (config.run.dir, config.checkpoint.dir, config.run.export) if folder]
    task = LanguageTask(config.model, config.data, config.eval, config.sample, config.seed, outputs)
    if config.data.tokenizer or not for_shapes_only:
        size, model = task.tokenizer.size, config.model
        # A model's own tokenizer may list tokens that it has no rows for, as Gemma 3's does for images.
        has_added_tokens = model.pretrained and config.data.tokenizer and size > model.vocab_size
        if has_added_tokens or "vocab_size" not in model.model_fields_set:
            config = load_config(config, {"model": {"vocab_size": size}})
    if for_training and config.model.pretrained:
        config = config.model_copy(update={"model": config.model.model_copy(update=_head_and_vocabulary(config))})
        warn_of_frozen_rows(config)
    if for_training and (tokens := config.sample.tokens):
        prompt = len(task.tokenizer.encode(config.sample.prompt)) if config.sample.prompt else 1
        check_length(config.model, prompt + tokens, f"a prompt with sample.tokens {tokens}", "lower sample.tokens")
    task.model = config.model
    return config, task


def _head_and_vocabulary(config: Config) -> dict[str, Any]:
    """A run that resumes keeps the head that it has, needs no pretrained weights, and does not start to grow."""
    model, checkpoints = config.model, config.checkpoint.dir or str(Path(config.run.dir).expanduser() / "checkpoints")
    assert model.pretrained
    if not checkpoint_steps(checkpoints):
        return {"tie_embeddings": with_stored_head(model).tie_embeddings}
    saved = read_manifest(checkpoints).config.get("model", {})
    kept = {"tie_embeddings": model.tie_embeddings and saved.get("tie_embeddings", True)}
    size = saved.get("vocab_size", model.vocab_size)
    if size < model.vocab_size and size == read_pretrained(model.pretrained)["vocab_size"]:
        warnings.warn(
            f"the run resumes with its vocabulary of {size} tokens; for {model.vocab_size}, use a new run.dir",
            stacklevel=3,
        )
        kept["vocab_size"] = size
    return kept
