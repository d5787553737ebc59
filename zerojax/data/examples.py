"""Measures the examples, which are prompts with their completions and chats, since no row may hold half of one."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from zerojax.data.documents import Notes, Span
from zerojax.errors import ConfigError


class Examples:
    """Passes on a corpus's spans, without the examples that need rows longer than `limit`, if that is given.

    Attributes:
        longest: the row length that the longest example which was passed on needs, and its place.
    """

    def __init__(self, limit: int | None, notes: Notes) -> None:
        self._limit, self._notes = limit, notes
        self.longest = (0, "")

    def measure(self, spans: Iterable[Span]) -> Iterator[Span]:
        for place, group in itertools.groupby(spans, lambda span: span.example):
            if not place:
                yield from group
                continue
            example = list(group)
            length = _last_target(example)
            if self._limit and length > self._limit:
                fault = f"the example is longer than data.sequence_length {self._limit}"
                self._notes.add("record", place, f"{fault}, and data.skip_long_examples leaves it out")
                continue
            if length > self.longest[0]:
                self.longest = (length, place)
            yield from example


def check_examples_fit(longest: tuple[int, str], length: int) -> None:
    needed, place = longest
    if needed > length:
        raise ConfigError(
            f"{place}: this example, the longest, needs a row of {needed:,} tokens, and data.sequence_length is "
            f"{length}, so its reply would be trained on without its prompt; set data.sequence_length={needed}, or "
            "data.skip_long_examples=true to leave out the examples that do not fit"
        )


def _last_target(example: list[Span]) -> int:
    """The position of the last token that the loss counts, which is the number of tokens that it is predicted from."""
    start = last = 0
    if later := [index for index, span in enumerate(example) if span.starts_rejected and index]:
        return max(_last_target(example[: later[0]]), _last_target(example[later[0] :]))  # each has a row's length
    for span in example:
        if isinstance(span.loss_mask, np.ndarray):
            last = start + int(np.flatnonzero(span.loss_mask).max(initial=0))
        elif span.loss_mask and len(span.content):
            last = start + len(span.content) - 1
        start += len(span.content)
    return last
