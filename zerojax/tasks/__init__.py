"""What is trained: a model, its loss and its data. The commands know a model only through its `Task`."""

from collections.abc import Mapping
from typing import Any

from zerojax.config.schema import ModelConfig
from zerojax.tasks.language import LanguageTask
from zerojax.tasks.language_settings import resolve_language_task as resolve_task
from zerojax.tasks.task import Task, TaskData

__all__ = ["Task", "TaskData", "resolve_task", "saved_task"]


def saved_task(saved_config: Mapping[str, Any]) -> Task:
    """As much of a checkpoint's task as an export needs. Nothing is fetched."""
    return LanguageTask(ModelConfig.model_validate(saved_config["model"]))
