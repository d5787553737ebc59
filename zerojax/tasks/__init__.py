"""What is trained: a model, its loss and its data. The commands know a model only through its task."""

from zerojax.tasks.choice import TaskSource, language_task, resolve_task
from zerojax.tasks.custom import Task
from zerojax.tasks.task import BaseTask, TaskData, saved_kind

__all__ = ["BaseTask", "Task", "TaskData", "TaskSource", "language_task", "resolve_task", "saved_kind"]
