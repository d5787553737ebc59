"""Each architecture against logits that were recorded from transformers."""

import json

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

from tests.fixtures.record_transformers import LOGITS, MODELS, TOKENS, draw_weights
from zerojax.models import load_pretrained

RECORDED = json.loads(MODELS.read_text())


@pytest.mark.parametrize("name", RECORDED)
def test_a_loaded_model_gives_the_logits_that_transformers_gave(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(RECORDED[name]["config"]))
    safetensors.numpy.save_file(draw_weights(RECORDED[name]["shapes"]), tmp_path / "model.safetensors")
    model = load_pretrained(tmp_path, devices=jax.devices()[:1])
    with jax.default_matmul_precision("highest"), np.load(LOGITS) as expected:
        chex.assert_trees_all_close(jax.jit(lambda model: model(TOKENS))(model), expected[name], atol=1e-4)
