"""The greedy choice, and its dealings with a compiler that is only a formula here."""

import numpy as np
import pytest

from zerojax.backends.remat import Kind
from zerojax.fitting.choice import buy, fit
from zerojax.fitting.offers import Offer, Offers
from zerojax.passes.spend import THRIFT, Spending

ATTENTION, PRODUCTS, WEIGHTS = Kind("attention", 8192), Kind("products", 4096), frozenset(["w"])
OFFERS = [
    Offer("unroll", WEIGHTS, 0, 5),
    Offer("keep", ATTENTION, 10, 20, (1,) * 10),
    Offer("keep", PRODUCTS, 100, 100, (10,) * 10),
    Offer("unreduced", WEIGHTS, 60, 40),
    Offer("hold", WEIGHTS, 50, 25),
    Offer("keep all", None, 5, 1),
]


def size_of(spending):
    def kept(remat):
        return 11.5 if remat == "none" else 0 if remat == "full" else (ATTENTION in remat) + 10 * (PRODUCTS in remat)

    layers = (10 - spending.last_layers) * kept(spending.remat) + spending.last_layers * kept(spending.last_remat)
    return layers + 50 * bool(spending.held) + 60 * bool(spending.unreduced) - 20 * spending.offloads_inputs


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        (1, THRIFT),
        (29, Spending(frozenset([ATTENTION]))),
        (45, Spending(frozenset([ATTENTION]), frozenset([ATTENTION, PRODUCTS]), 3)),
        (109, Spending(frozenset([ATTENTION]), frozenset([ATTENTION, PRODUCTS]), 8)),
        (120, Spending("none")),
        (170, Spending("none", unrolls=True, held=WEIGHTS)),
        (225, Spending("none", unrolls=True, held=WEIGHTS, unreduced=WEIGHTS)),
    ],
)
def test_the_best_offers_that_fit_are_bought_with_what_they_need(room, expected):
    basket = buy(OFFERS, room)
    assert basket.spending == expected
    assert basket.nbytes == size_of(expected) <= room


def fitted(limit, true_least, size=size_of):
    tried = {}
    chosen = fit(Offers(OFFERS, 50, True), 100, limit, lambda x: tried.setdefault(x, true_least + size(x)))
    return chosen, tried


def test_a_wrong_estimate_of_the_rest_of_the_step_costs_one_more_compilation():
    random = np.random.default_rng(0)
    for true_least, spare in zip(random.uniform(110, 200, 200), random.uniform(0, 260, 200), strict=True):
        chosen, tried = fitted(true_least + spare, true_least)
        assert tried[chosen] <= true_least + spare
        assert len(tried) <= 2


def test_offers_that_take_far_more_than_their_estimates_still_end_in_a_step_that_fits():
    for limit in range(150, 700, 7):
        chosen, tried = fitted(limit, 150, lambda x: 3 * size_of(x) + 300 * x.unrolls)
        assert tried[chosen] <= limit
        assert len(tried) <= 4


def test_inputs_go_to_the_host_only_if_nothing_else_fits():
    assert fitted(150, 150)[0] == THRIFT
    assert fitted(149, 150)[0] == fitted(100, 150)[0] == Spending(offloads_inputs=True)
