"""The exceptions that zerojax raises on purpose."""

import difflib
from collections.abc import Iterable

import jax

_LONGEST_LINE, _LONGEST_REPORT = 800, 1200  # characters


class ZerojaxError(Exception):
    """Base class. Commands print these without a traceback."""


class ConfigError(ZerojaxError, ValueError):
    """A config, model, loss or batch that cannot be trained as given."""


class CheckpointError(ZerojaxError):
    """A checkpoint that cannot be written, or cannot be read into this engine."""


class DataError(ZerojaxError):
    """A file of the data that has changed or gone while a run reads it."""


class PeerError(ZerojaxError):
    """Another process of the run has died, failed or not come in time."""


class DeviceMemoryError(ZerojaxError, jax.errors.JaxRuntimeError):
    """A device ran out of memory. The message says which settings would free some."""


class DivergedError(ZerojaxError, FloatingPointError):
    """`optimizer.max_skipped_steps` steps in a row were skipped."""


def nearest(word: str, known: Iterable[str], count: int = 1) -> list[str]:
    """The `count` members of `known` that look most like `word`, best first."""
    return difflib.get_close_matches(word, list(known), n=count, cutoff=0.0)


def close_match(word: str, known: Iterable[str]) -> str | None:
    """The member of `known` that `word` misspells, shortens or extends by whole words, if there is one."""
    word, names = word.lower().replace("-", "_"), list(known)
    if misspelt := difflib.get_close_matches(word, names, n=1, cutoff=0.75):
        return misspelt[0]

    def is_related(name: str) -> bool:
        shorter, longer = sorted((word, name), key=len)
        return f"_{shorter}_" in f"_{longer}_" or (len(shorter) > 2 and longer.startswith(shorter))

    return next(iter(nearest(word, filter(is_related, names))), None)


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def format_problems(problems: Iterable[str]) -> str:
    """A line for each of the first `problems`, as many as can be read at a glance. The others are never asked for."""
    lines: list[str] = []
    for problem in problems:
        if sum(map(len, lines)) > _LONGEST_REPORT:
            return "\n".join([*lines, "there are more problems; check that this is the config that you meant to give"])
        half = _LONGEST_LINE // 2
        lines.append(problem if len(problem) <= _LONGEST_LINE else f"{problem[:half]} ... {problem[-half:]}")
    return "\n".join(lines)


def format_list(items: Iterable[str], limit: int = 5) -> str:
    """The first few of `items` for a message, and how many were left out."""
    listed = list(items)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
