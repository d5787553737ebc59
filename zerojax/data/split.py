"""The record of what a run holds out of its data. Its checkpoints carry it, so that it never changes."""

from typing import NamedTuple


class Split(NamedTuple):
    """`Split()` holds out nothing."""

    fraction: float = 0.0  # `eval.fraction`
    max_rows: int = 0  # `eval.max_rows`
    length: int = 0  # the tokens in each passage of a long document
    passages: str | None = None  # their hashes in base64, or None if rows are held out by their positions
    longest: int = 0  # the tokens in the longest plain document that is one passage

    @property
    def is_by_position(self) -> bool:
        return self.fraction > 0 and self.passages is None
