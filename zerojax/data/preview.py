"""Shows rows as the model sees them, for a person to check."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from zerojax.data.conversations import PAIR_FIELDS
from zerojax.data.mixture import Mixture
from zerojax.data.rows import Subset
from zerojax.data.sequences import STARTS_DOCUMENT, STARTS_REJECTED


def show_rows(source: Subset | Mixture, count: int, seed: int, decode: Callable[[Sequence[int]], str]) -> str:
    """Returns the text of the first `count` rows that training visits, with the tokens that the loss counts marked."""
    from zerojax.data.batches import row_order  # Grain takes seconds to import

    lines = ["the first rows; the loss counts what is between ⟦ and ⟧"]
    order = row_order(source, seed)
    for number in range(min(count, source.size)):
        ids, flags = source.row(order[number])
        is_counted = flags == 0
        is_counted[0] = False  # nothing in the row comes before it
        starts = np.flatnonzero(flags[1:] & (STARTS_DOCUMENT | STARTS_REJECTED)) + 1
        documents = zip(np.split(ids, starts), np.split(is_counted, starts), strict=True)
        for document, (tokens, counted) in enumerate(documents, start=1):
            name = PAIR_FIELDS[document - 1] if source.corpus.has_pairs else f"document {document}"
            lines.append(f"--- row {number + 1}, {name}: {len(tokens)} tokens, {counted.sum()} counted")
            lines.append(_marked(tokens.tolist(), counted, decode))
    return "\n".join(lines)


def _marked(ids: list[int], is_counted: np.ndarray, decode: Callable[[Sequence[int]], str]) -> str:
    """Decodes from the document's start for each stretch, since a tokenizer may drop the space that starts a text."""
    text, pieces, start, stop = decode(ids), [], 0, 0
    for counted, group in itertools.groupby(is_counted):
        stop += len(list(group))
        piece = text[start : len(decode(ids[:stop]))]
        pieces.append(f"⟦{piece}⟧" if counted else piece)
        start += len(piece)
    return "".join(pieces)
