"""Chooses what is held out by its content, so that it does not depend on what else the corpus has."""

import base64
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zerojax.config.schema import EvalConfig
from zerojax.data.passages import divide, passages
from zerojax.data.rows import Rows, Subset, hold_out
from zerojax.errors import ConfigError

_LONGEST_WHOLE = 32  # rows


class Split(NamedTuple):
    """What a run holds out, which is nothing for `Split()`. Its checkpoints carry it, so that it never changes."""

    fraction: float = 0.0  # `eval.fraction`
    max_rows: int = 0  # `eval.max_rows`
    length: int = 0  # the tokens in each passage of a long document
    passages: str | None = None  # their hashes in base64, or None if rows are held out by their positions
    longest: int = 0  # the tokens in the longest plain document that is one passage

    @property
    def is_by_position(self) -> bool:
        return self.fraction > 0 and self.passages is None


def choose_split(sources: Sequence[Rows], evaluation: EvalConfig) -> Split:
    """The split of a new run. It is by position only if some source has too few different passages."""
    split = Split(evaluation.fraction, evaluation.max_rows, sources[0].length)
    counts = _counts(sources, split)
    if not any(counts) and "fraction" in evaluation.model_fields_set:
        raise ConfigError(
            f"eval.fraction {evaluation.fraction} of the {len(sources[0])} rows of {sources[0].corpus.name} is less "
            "than one; raise it, set eval.path, or set eval.every to 0"
        )
    # At least one passage is held out, and a whole document could be most of a small source.
    tokens = min((rows.corpus.tokens for rows, count in zip(sources, counts, strict=True) if count), default=0)
    longest = min(_LONGEST_WHOLE * split.length, int(min(4 * split.fraction, 0.5) * tokens))
    split = split._replace(longest=max(split.length, longest))
    chosen = [
        _lowest_hashes(rows, split, most)
        for rows, most, count in zip(sources, _limits(sources, split), counts, strict=True)
        if count
    ]
    if not all(map(len, chosen)):
        return split
    hashes = np.unique(np.concatenate([np.empty(0, "<u8"), *chosen]))
    return split._replace(passages=base64.b64encode(hashes.tobytes()).decode())


def apply_split(sources: Sequence[Rows], split: Split) -> list[tuple[Subset, Subset]]:
    """Each source's training rows and held-out rows."""
    if split.passages is None:
        return list(map(hold_out, sources, _counts(sources, split)))
    hashes = np.frombuffer(base64.b64decode(split.passages), "<u8")

    def apply(rows: Rows, most: int) -> tuple[Subset, Subset]:
        table = passages(rows.corpus, split.length, split.longest)
        low = table[table["hash"] <= hashes.max()]
        if not len(chosen := low[np.isin(low["hash"], hashes)]):
            return hold_out(rows, 0)
        training, held_out = (Rows(corpus, rows.length) for corpus in divide(rows.corpus, chosen))
        return Subset(training, len(training), whole=rows.corpus), Subset(held_out, min(len(held_out), most))

    limits = _limits(sources, split)
    return list(map(apply, sources, limits)) if len(hashes) else [hold_out(rows, 0) for rows in sources]


def _lowest_hashes(rows: Rows, split: Split, most: int) -> np.ndarray:
    """Those in the lowest `fraction` of the range, as far as their passages fit in `most` rows, and at least one."""
    table, tokens = passages(rows.corpus, split.length, split.longest), rows.corpus.tokens
    low = table[table["hash"] <= max(int(split.fraction * 2**64), int(table["hash"].min(initial=2**64 - 1)))]
    hashes, copies = np.unique(low["hash"], return_inverse=True)
    sizes = np.cumsum(np.bincount(copies, low["stop"] - low["start"] - low["continues"]))
    count = max(1, np.count_nonzero(sizes <= most * tokens / len(rows)))
    return hashes[:count][sizes[:count] <= tokens / 2] if len(table) > len(low[copies == 0]) else hashes[:0]


def _limits(sources: Sequence[Rows], split: Split) -> list[int]:
    """The sources share `eval.max_rows` equally, so that other weights hold out the same rows."""
    return [len(range(number, split.max_rows, len(sources))) for number in range(len(sources))]


def _counts(sources: Sequence[Rows], split: Split) -> list[int]:
    limits = _limits(sources, split)
    return [min(int(split.fraction * len(rows)), most) for rows, most in zip(sources, limits, strict=True)]
