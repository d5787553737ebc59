"""What the traced loss shows about the parameters, and what the engine does with that."""

import jax.numpy as jnp
import numpy as np
import pytest
import yaml

from tests.common import assert_same_bits, make, normal

MUON = "optimizer.name=muon"
MODEL = normal(0, wte=(12, 8), wpe=(6, 8), mixer=(8, 8), picked=(8, 8))
TOKENS = np.arange(16).reshape(4, 4) % 12


def loss_fn(model, tokens, key):
    x = model["wte"][tokens] + model["wpe"][: tokens.shape[1]]
    x = jnp.tanh(x @ model["mixer"])[..., :4] @ model["picked"][:4]
    return jnp.mean((x @ model["wte"].T) ** 2)


def groups_of(engine):
    rows = (line.split() for line in engine.summary().splitlines())
    return {row[0]: "muon" if "muon" in row else "adamw" for row in rows if row[0] in MODEL}


def test_an_indexed_table_is_trained_as_if_a_rule_had_sent_it_to_adamw():
    by_rule = make(MODEL, loss_fn, MUON, {"optimizer.rules": [{"match": "w?e", "use": "adamw"}]})
    found = make(MODEL, loss_fn, MUON)
    for engine in (by_rule, found):
        engine.step(TOKENS)
    assert groups_of(found) == {"wte": "adamw", "wpe": "adamw", "mixer": "muon", "picked": "muon"}
    assert_same_bits(dict(found.params), dict(by_rule.params))


def test_a_rule_can_still_give_a_table_to_muon():
    engine = make(MODEL, loss_fn, MUON, {"optimizer.rules": [{"match": "wte", "use": "muon"}]})
    engine.lower(TOKENS)
    assert (groups_of(engine)["wte"], groups_of(engine)["wpe"]) == ("muon", "adamw")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_resumed_run_keeps_the_routing_and_the_moments(tmp_path):
    first, resumed = make(MODEL, loss_fn, MUON), make(MODEL, loss_fn, MUON)
    first.step(TOKENS)
    first.save(tmp_path)
    first.wait()
    resumed.load(tmp_path)
    for engine in (first, resumed):
        engine.step(TOKENS)
    assert_same_bits(dict(resumed.params), dict(first.params))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_checkpoint_that_names_no_tables_resumes_with_muon_on_them(tmp_path):
    """That is how version 0.1.0 wrote it."""
    first = make(MODEL, loss_fn, MUON)
    first._knows_tables = True
    first.step(TOKENS)
    first.save(tmp_path)
    first.wait()
    resumed = make(MODEL, loss_fn, MUON)
    resumed.lower(TOKENS)
    resumed.load(tmp_path)
    for engine in (first, resumed):
        engine.step(TOKENS)
    assert groups_of(resumed)["wte"] == "muon"
    assert_same_bits(dict(resumed.params), dict(first.params))


def test_the_warning_for_a_kernel_above_rank_2_shows_rules_that_give_it_to_muon():
    model = {"layers": [normal(seed, qkv=(8, 2, 4), out=(2, 4, 8)) for seed in range(2)]}

    def attention_like(model, x, key):
        for layer in model["layers"]:
            x = jnp.einsum("bhd,hdo->bo", jnp.einsum("bi,ihd->bhd", x, layer["qkv"]), layer["out"])
        return x.sum()

    with pytest.warns(UserWarning, match="AdamW") as caught:
        make(model, attention_like, MUON).lower(np.ones((2, 8), np.float32))
    rules = yaml.safe_load(f"[{str(caught[-1].message).split('now trains: ')[1]}]")
    assert rules == [
        {"match": "layers/*/out", "matrix": {"in": [0, 1], "out": [2]}},
        {"match": "layers/*/qkv", "matrix": {"in": [0], "out": [1, 2]}},
    ]
    assert set(make(model, attention_like, MUON, {"optimizer.rules": rules}).summary().groups) == {"muon"}


def test_the_summary_shows_a_large_array_that_the_loss_closes_over():
    teacher = jnp.ones((8, 2**16))
    engine = make(normal(0, w=(8, 8)), lambda model, x, key: (x @ model["w"] @ teacher).mean())
    engine.lower(np.ones((2, 8), np.float32))
    assert "closes over 2.0 MiB of arrays (float32[8, 65536])" in engine.summary()
    assert "lr_scale: 0" in engine.summary()
