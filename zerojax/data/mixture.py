"""Several sources of rows, which training draws from in fixed proportions."""

import itertools
from collections.abc import Sequence
from fractions import Fraction
from math import lcm

import numpy as np

from zerojax.data.corpus import Corpus
from zerojax.data.rows import Batch, Subset, make_batch


class Mixture:
    """The rows of `sources`, numbered one source after another. `size` is the number of all their rows together."""

    def __init__(self, sources: Sequence[Subset], weights: Sequence[float]) -> None:
        self.sources = sources
        exact = [Fraction(str(weight)) for weight in weights]  # so that 0.7 and 0.3 are 7 to 3
        self.shares = [weight / sum(exact) for weight in exact]
        period = lcm(*(share.denominator for share in self.shares))
        self._counts = [int(share * period) for share in self.shares]
        *self.first_rows, self.size = itertools.accumulate((source.size for source in sources), initial=0)
        self.corpus = _joined([source.corpus for source in sources], self.shares)

    def draw(self, position: int) -> tuple[int, int]:
        """Returns the source of the stream's row at `position`, and how many rows that source gave before it.

        The first source takes evenly spaced positions, the second takes evenly spaced ones of those left, and so on.
        """
        total = sum(self._counts)
        for source, count in enumerate(self._counts[:-1]):
            before, after = ((2 * length * count + total) // (2 * total) for length in (position, position + 1))
            if after > before:
                return source, before
            position, total = position - before, total - count
        return len(self._counts) - 1, position

    def row(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        source = int(np.searchsorted(self.first_rows, index, "right")) - 1
        return self.sources[source].row(index - self.first_rows[source])

    def read(self, indices: np.ndarray) -> Batch:
        return make_batch(self, indices, self.sources[0].rows.length, self.corpus)


def _joined(corpora: Sequence[Corpus], shares: Sequence[Fraction]) -> Corpus:
    return Corpus(
        f"data.path {', '.join(corpus.name.removeprefix('data.path ') for corpus in corpora)}",
        [part for corpus in corpora for part in corpus.parts],
        [f"{share}({' '.join(corpus.checksums)})" for corpus, share in zip(corpora, shares, strict=True)],
        {file: checksum for corpus in corpora for file, checksum in corpus.files.items()},
        has_boundaries=any(corpus.has_boundaries for corpus in corpora),
        has_prompts=any(corpus.has_prompts for corpus in corpora),
        has_chats=any(corpus.has_chats for corpus in corpora),
        packs=corpora[0].packs,
        has_pairs=corpora[0].has_pairs,
        stop_tokens=sorted({token for corpus in corpora for token in corpus.stop_tokens}),
        shares=[str(share) for share in shares],
    )
