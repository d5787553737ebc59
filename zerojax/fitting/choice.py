"""Buys greedily from a step's offers, and lets the compiler's figure have the last word."""

import bisect
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from zerojax.backends.remat import Remat
from zerojax.fitting.offers import Offer, Offers
from zerojax.graph.graph import Graph
from zerojax.passes.spend import THRIFT, Spending

_WORTH_COMPILING = 0.03  # of the time that all the offers together would save. Each further compilation must gain more
_MOST_GUESSES = 3  # that turn out too large, before nothing is bought
_MARGIN = 0.015  # of the limit, left free for each guess so far


class Basket(NamedTuple):
    spending: Spending
    nbytes: float
    seconds: float


def buy(offers: list[Offer], room: float) -> Basket:
    """The offers that fit in `room` bytes, in their order. One that needs others waits for them."""
    bought: list[Offer] = []
    nbytes, last = 0.0, dict[Offer, int]()

    def is_open(offer: Offer) -> bool:
        return offer not in (*bought, *last) and all(each in bought for each in offers if _needs(offer, each))

    for _ in offers:
        for offer in filter(is_open, offers):
            if offer.nbytes <= room - nbytes:
                bought, nbytes = [*bought, offer], nbytes + offer.nbytes
                break
            if not last and (count := _last_layers_within(offer.by_layer, room - nbytes)):
                last[offer], nbytes = count, nbytes + sum(offer.by_layer[-count:])
                break

    def subjects(kind: str) -> list[Any]:
        return [offer.subject for offer in bought if offer.kind == kind]

    remat: Remat = "none" if subjects("keep all") else frozenset(subjects("keep")) or "full"
    unreduced = frozenset().union(*subjects("unreduced"))
    spending = Spending(
        remat, unrolls=bool(subjects("unroll")), held=unreduced.union(*subjects("hold")), unreduced=unreduced
    )
    seconds = sum(offer.seconds for offer in bought)
    for offer, count in last.items():
        more = "none" if offer.kind == "keep all" else frozenset([*subjects("keep"), offer.subject])
        spending = spending._replace(last_remat=more, last_layers=count)
        seconds += offer.seconds * sum(offer.by_layer[-count:]) / offer.nbytes
    return Basket(spending, nbytes, seconds)


def fit(offers: Offers, state_bytes: int, limit: int, measure: Callable[[Spending], int]) -> Spending:
    """The fastest spending that is found to take at most `limit` bytes, or if none does, the one that takes least.

    `measure` compiles the step. It is called once if the first estimate is good, and usually twice otherwise.
    """
    left, worthwhile = offers.all, _WORTH_COMPILING * sum(offer.seconds for offer in offers.all)
    least, ceiling, best = state_bytes + offers.least_temporaries, math.inf, None
    for guess in range(_MOST_GUESSES + 1):
        room = min((1 - _MARGIN * max(guess, 0.3)) * limit - least, ceiling)
        basket = buy(left, room if guess < _MOST_GUESSES or best else -math.inf)
        if best and basket.seconds <= best.seconds + worthwhile * guess**2:
            break
        needed = measure(basket.spending)
        if needed <= limit:
            best = basket
        elif best:
            break
        elif basket.spending == THRIFT:
            offloading = Spending(offloads_inputs=True)
            return offloading if offers.can_offload and measure(offloading) < needed else THRIFT
        elif basket.spending.unrolls:  # the scans may well take less than straight code
            left = [offer for offer in left if offer.kind != "unroll"]
        else:
            ceiling = (1 - _MARGIN) * basket.nbytes
        least = needed - basket.nbytes
    assert best
    return best.spending


def _needs(offer: Offer, other: Offer) -> bool:
    if other.kind == "hold":
        return offer.kind in ("unreduced", "unroll") and not offer.subject.isdisjoint(other.subject)
    return (offer.kind, other.kind) in (("keep all", "keep"), ("unroll", "keep all"))


def _last_layers_within(sizes: tuple[float, ...], room: float) -> int:
    """How many of the last layers fit. One layer by itself would leave its scan, so at least two go and two stay."""
    count = min(bisect.bisect([*itertools.accumulate(reversed(sizes))], room), len(sizes) - 2)
    return count if count >= 2 and any(sizes[-count:]) else 0


def describe(spending: Spending, graph: Graph, nbytes: int, limit: int) -> str:
    """The line for the summary, of a step that takes `nbytes`."""

    def kept(remat: Remat) -> str:
        if isinstance(remat, str):
            return {"none": "all but elementwise results", "full": "only their inputs"}[remat]
        products = sum(kind.label == "products" for kind in remat)
        named = sorted({f"the results of {kind.label}" for kind in remat if kind.label != "products"})
        return " and ".join(named + [f"{products} kind{'s' * (products > 1)} of product"] * bool(products))

    parts = [f"memory: {nbytes / 2**30:.4g} of {limit / 2**30:.4g} GiB as compiled"]
    if layers := sum(bool(layer.remat) for layer in graph.layers):
        parts.append(f"with remat auto, {layers - spending.last_layers} layers keep {kept(spending.remat)}")
    parts += [f"the last {spending.last_layers} keep {kept(spending.last_remat)}"] * bool(spending.last_layers)
    parts += ["they are unrolled"] * spending.unrolls + ["their inputs wait in host memory"] * spending.offloads_inputs
    parts += ["weights stay gathered for all the microbatches"] * bool(spending.held)
    return "; ".join(parts + ["gradients are reduced once a step"] * bool(spending.unreduced))
