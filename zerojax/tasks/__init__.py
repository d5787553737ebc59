"""What is trained: a model, its loss and its data. The commands know a model only through its `Task`."""

from collections.abc import Mapping
from typing import Any

from zerojax.config import Config, load_config
from zerojax.config.schema import ModelConfig
from zerojax.models import resolve
from zerojax.tasks.language import LanguageTask
from zerojax.tasks.task import Task, TaskData

__all__ = ["Task", "TaskData", "resolve_task", "saved_task"]


def resolve_task(config: Config, *, for_shapes_only: bool = False) -> tuple[Config, Task]:
    """The task of a trainer's config, and that config with what the pretrained model or the tokenizer decides.

    This may take a download. With `for_shapes_only`, a tokenizer is fetched only if the config names one.
    """
    config = resolve(config)
    task = LanguageTask(config.model, config.data, config.eval, config.sample, config.seed)
    if config.data.tokenizer or not for_shapes_only:
        vocab_size = task.tokenizer.size
        if "vocab_size" not in config.model.model_fields_set:
            config = load_config(config, {"model": {"vocab_size": vocab_size}})
            task.model = config.model
    return config, task


def saved_task(saved_config: Mapping[str, Any]) -> Task:
    """As much of a checkpoint's task as an export needs. Nothing is fetched."""
    return LanguageTask(ModelConfig.model_validate(saved_config["model"]))
