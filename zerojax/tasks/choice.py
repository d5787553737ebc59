"""From `--task` or `task=`, and a config, to the task that is trained."""

import inspect
from collections.abc import Callable
from typing import TypeAlias

from zerojax.config import Config
from zerojax.config.differences import changed_keys
from zerojax.errors import ConfigError, format_list
from zerojax.params.additions import with_lora_rule
from zerojax.runtime.user_code import import_named
from zerojax.tasks.language import LanguageTask
from zerojax.tasks.language_settings import resolve_language_task
from zerojax.tasks.settings import CONFIG, check_settings
from zerojax.tasks.task import BaseTask

TaskSource: TypeAlias = BaseTask | Callable[..., BaseTask] | str | None

_LANGUAGE_KEYS = ("model", "data", "preference", "sample", "eval.path")


def language_task(config: Config) -> LanguageTask:
    """The built-in task for `config`, to change with `dataclasses.replace`, as for another `loss_fn`."""
    return resolve_language_task(config, for_training=True)[1]


def resolve_task(
    config: Config, source: TaskSource = None, *, for_shapes_only: bool = False, for_training: bool = False
) -> tuple[Config, BaseTask]:
    """The task, by default the built-in one, and `config` with all that the task decides.

    `resolve_language_task` describes the keywords.
    """
    if source is None:
        if config.task:
            raise ConfigError(
                f"task.{min(config.task)} is a setting for your own task; name that with --task module:name"
            )
        config, language = resolve_language_task(config, for_shapes_only=for_shapes_only, for_training=for_training)
        return language.resolved(config), language
    made = import_named(source, "--task") if isinstance(source, str) else source
    reads_config = callable(made) and CONFIG in inspect.signature(made).parameters
    if callable(made):
        arguments, record = check_settings(made, config.task)
        config = config.model_copy(update={"task": record})
        task = made(**arguments, **({CONFIG: config} if reads_config else {}))
    elif config.task:
        raise ConfigError(f"task.{min(config.task)} is set, and only a function that returns a Task can take settings")
    else:
        task = made
    if not isinstance(task, BaseTask):
        raise ConfigError(
            f"the task should be a zerojax.Task(model, loss_fn, data), or a function that returns one; got a "
            f"{type(task).__name__}"
        )
    changes = changed_keys(Config().model_dump(), config.model_dump())
    unread = [change.key for change in changes if change.is_in(*_LANGUAGE_KEYS) and not change.is_in("model.lora")]
    if unread and not (reads_config or isinstance(task, LanguageTask)):
        raise ConfigError(
            f"only the built-in task reads {format_list(unread)}; give your task's settings under task, as in "
            "task.width=64, or let its function take an argument named config"
        )
    if task.optimizer is not None:
        config = config.model_copy(update={"optimizer": config.optimizer.for_own_transformation()})
    return task.resolved(with_lora_rule(config)), task
