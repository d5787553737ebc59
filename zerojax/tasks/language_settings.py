"""Completes the built-in task's config with what the pretrained model and the tokenizer decide."""

from pathlib import Path

from zerojax.checkpoint import checkpoint_steps, read_manifest
from zerojax.config import Config, load_config
from zerojax.config.schema import ModelConfig
from zerojax.models import resolve
from zerojax.models.pretrained import with_stored_head
from zerojax.tasks.language import LanguageTask


def resolve_language_task(
    config: Config, *, for_shapes_only: bool = False, for_training: bool = False
) -> tuple[Config, LanguageTask]:
    """The task of a trainer's config, and that config with what the pretrained model or the tokenizer decides.

    This may take a download. With `for_shapes_only`, a tokenizer is fetched only if the config names one. With
    `for_training`, the weights are fetched too if they decide whether the head is tied.
    """
    config = resolve(config)
    if for_training and config.model.pretrained and config.model.tie_embeddings:
        config = config.model_copy(update={"model": _with_head(config)})
    outputs = [folder for folder in (config.run.dir, config.checkpoint.dir, config.run.export) if folder]
    task = LanguageTask(config.model, config.data, config.eval, config.sample, config.seed, outputs)
    if config.data.tokenizer or not for_shapes_only:
        vocab_size = task.tokenizer.size
        if "vocab_size" not in config.model.model_fields_set:
            config = load_config(config, {"model": {"vocab_size": vocab_size}})
            task.model = config.model
    return config, task


def _with_head(config: Config) -> ModelConfig:
    """A run that resumes keeps the head that it has, and needs no pretrained weights."""
    checkpoints = config.checkpoint.dir or str(Path(config.run.dir).expanduser() / "checkpoints")
    if not checkpoint_steps(checkpoints):
        return with_stored_head(config.model)
    is_tied = read_manifest(checkpoints).config.get("model", {}).get("tie_embeddings", True)
    return config.model.model_copy(update={"tie_embeddings": is_tied})
