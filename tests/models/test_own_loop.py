"""Generating from the built-in model, and exporting it from an engine of the user's own."""

import jax
import numpy as np
import pytest
from flax import nnx

from tests.common import SGD, assert_close, make
from zerojax import ConfigError, load_config
from zerojax.models import Llama, generate, language_model_loss, load_pretrained, save_pretrained

SIZES = {"layers": 2, "width": 16, "heads": 2, "vocab_size": 12, "architecture": "mistral", "sliding_window": 5}
TOKENS = np.random.default_rng(0).integers(12, size=(4, 9))


@pytest.fixture(scope="module")
def model():
    """With large weights, so that its predictions depend on the context."""
    model = nnx.jit(lambda: Llama(load_config({"model": SIZES}).model, nnx.Rngs(0)))()
    return jax.tree.map(lambda x: x if x.shape[-2:] in ((2, 16), (16,)) else 15 * x, model)


logits_of = nnx.jit(lambda model, tokens: model(tokens))


@pytest.mark.slow
def test_a_batch_of_prompts_continues_as_the_logits_say_and_compiles_once(model, compilations):
    for lengths, new in [((1, 7, 3), 4), ((9, 2, 2), 3)]:
        prompts = [row[:length].tolist() for row, length in zip(TOKENS, lengths, strict=False)]
        results = generate(model, prompts, new)
        for prompt, result in zip(prompts, results, strict=True):
            row = np.pad([*prompt, *result], (0, 12 - len(prompt) - new))
            assert result == logits_of(model, row[None])[0, len(prompt) - 1 :][:new].argmax(-1).tolist()
    stop = results[0][1]
    assert generate(model, prompts, 3, stop=stop) == [row[: [*row, stop].index(stop)] for row in results]
    assert compilations.count("jit(_complete)") == 1


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (3, None), (None, 0.6), (5, 0.8)])
def test_tokens_are_drawn_with_the_probabilities_that_top_k_and_top_p_leave(model, top_k, top_p):
    chances = np.exp(np.float64(logits_of(model, np.full((1, 12), 3))[0, 0]) / 2)
    for limit in (top_k, top_p):
        order, chances = np.argsort(-chances), chances / chances.sum()
        kept = limit if isinstance(limit, int) else np.searchsorted(chances[order].cumsum(), limit or 2) + 1
        chances[order[kept:]] = 0
    draws = [generate(model, [[3]] * 100, 1, temperature=2, top_k=top_k, top_p=top_p, seed=seed) for seed in range(10)]
    shares = np.bincount(np.ravel(draws), minlength=12) / 1000
    assert not shares[chances == 0].any()
    np.testing.assert_allclose(shares, chances / chances.sum(), atol=0.05)
    with pytest.raises(ConfigError, match="0 < top_p <= 1"):
        generate(model, [3], 1, top_p=0)


def test_the_trained_one_of_two_models_is_saved_with_its_weights_or_their_average(model, tmp_path):
    def loss_fn(both, batch, key):
        return language_model_loss(both.policy, batch, key)

    config = {"ema.decay": 0.5, "optimizer.rules": [{"match": "reference/*", "lr_scale": 0}]}
    engine = make(nnx.Dict(policy=model, reference=nnx.clone(model)), loss_fn, SGD, config, devices=2)
    engine.step({"tokens": TOKENS[:, :-1], "targets": TOKENS[:, 1:]})
    for source, options, expected in [
        (engine, {}, engine.model.policy),
        (engine, {"ema": True, "overwrite": True}, engine.ema_model.policy),
        (model, {"overwrite": True}, model),
    ]:
        save_pretrained(source, tmp_path, **options)
        loaded = load_pretrained(tmp_path, devices=jax.devices()[:1])
        assert_close(*(dict(enumerate(jax.tree.leaves(each))) for each in (loaded, expected)), 0)
    for source, message in [
        (model, "is not empty"),
        (engine.model, "part=, one of 'policy', 'reference'"),
        ({}, "Llama"),
    ]:
        with pytest.raises(ConfigError, match=message):
            save_pretrained(source, tmp_path)
