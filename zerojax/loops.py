"""Loops whose length is known only as they run, labelled so that `zerojax.plan` can still count their work."""

import re
from collections.abc import Callable
from typing import TypeVar

import jax

T = TypeVar("T")


def loop(turns: jax.Array, usual: float, body: Callable[[jax.Array, T], T], first: T) -> T:
    """`fori_loop` from 0 to `turns`, which is `usual` on average on the busiest device."""
    with jax.named_scope(f"turns_{usual:.6f}"):
        return jax.lax.fori_loop(0, turns, body, first)


def usual_turns(instruction: str) -> float | None:
    """Of a compiled `while` instruction, if `loop` made it."""
    found = re.search(r'turns_([\d.]+)/while"', instruction)
    return float(found[1]) if found else None
