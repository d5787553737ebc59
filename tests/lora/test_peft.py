"""peft's folders, there and back."""

import json

import numpy as np
import pytest
import safetensors.numpy

from tests.common import assert_close, make, normal
from tests.lora.test_any_model import with_random_b
from tests.models import recording
from tests.models.test_pretrained import BATCH, TOKENS, WEIGHTS, write
from tests.models.test_transformers import our_logits
from zerojax import ConfigError
from zerojax.export import export
from zerojax.models import language_model_loss, load_pretrained, resolve, save_pretrained
from zerojax.params.trees import by_path

QUERY = "base_model.model.model.layers.1.self_attn.q_proj"
FACTORS = normal(0, **{f"{QUERY}.lora_A.weight": (2, 16), f"{QUERY}.lora_B.weight": (16, 2)})


def write_adapters(tmp_path, tensors=FACTORS, **settings):
    (folder := tmp_path / "adapters").mkdir(exist_ok=True)
    usual = {"peft_type": "LORA", "base_model_name_or_path": str(write(tmp_path / "base")), "r": 2, "lora_alpha": 6}
    (folder / "adapter_config.json").write_text(json.dumps(usual | {"use_dora": False, "bias": "none"} | settings))
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def engine_for(name, *settings):
    config = resolve([{"model": {"pretrained": name}}, *settings])
    return make(lambda: load_pretrained(name, config), language_model_loss, config)


def test_a_folder_is_merged_into_a_model_and_goes_on_training_in_an_engine(tmp_path):
    folder, expected = write_adapters(tmp_path), {path: weight.copy() for path, weight in WEIGHTS.items()}
    a, b = FACTORS.values()
    expected["layers/attention/query/kernel"][1] += 3 * (b @ a).T
    assert_close(by_path(load_pretrained(folder)), expected)
    engine = engine_for(folder)
    assert_close(by_path(engine.model), expected)
    assert_close({path: engine.params[path] for path in WEIGHTS}, WEIGHTS, 0)
    save_pretrained(engine, tmp_path / "again", adapters=True)
    assert_close(by_path(load_pretrained(tmp_path / "again")), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "does not implement use_dora True"),
        ({"bias": "all", "an_option_of_tomorrow": 3}, "bias 'all'.* an_option_of_tomorrow 3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"r": 3}, r"base needs \(3, 16\) and \(16, 3\)"),
        ({"r": "two"}, "r, lora_alpha and their patterns should be positive"),
        ({"base_model_name_or_path": "./gone"}, "base_model_name_or_path ./gone"),
        ({"tensors": FACTORS | normal(0, **{"model.embed_tokens.lora_embedding_A": (2, 31)})}, "lora_embedding_A"),
    ],
)
def test_what_we_lack_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        load_pretrained(write_adapters(tmp_path, **settings))


def test_other_settings_than_the_folders_are_refused(tmp_path):
    folder = write_adapters(tmp_path)
    with pytest.raises(ConfigError, match=r"have model.lora.rank 2; remove that key"):
        engine_for(folder, "model.lora.rank=4")
    config = resolve({"model": {"pretrained": folder}})
    with pytest.raises(ConfigError, match="inside a builder"):
        make(load_pretrained(folder, config), language_model_loss, config)


def their_model(name, folder):
    model = recording.their_model(name, vocab_size=31)
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def their_logits(model):
    import torch

    return model.eval()(torch.tensor(np.asarray(TOKENS))).logits.detach().numpy()


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("gemma3", {"alpha": 5, "rank_stabilised": True, "also_train": ["embed/*", "layers/mlp_norm/*"]}),
        ("gpt2", {"alpha": 3, "targets": ["query", "value", "down"]}),
        ("mixtral", {}),
    ],
)
def test_peft_gives_the_logits_of_what_we_export(tmp_path, name, lora):
    import peft

    base = their_model(name, tmp_path / "base")
    engine = engine_for(tmp_path / "base", {"model": {"lora": {"rank": 2} | lora}})
    with_random_b(engine, BATCH)
    engine.step(BATCH)
    engine.save(tmp_path / "run")
    engine.wait()
    export(tmp_path / "run", tmp_path / "out", adapters=True)
    expected = our_logits(engine.model, TOKENS)
    np.testing.assert_allclose(
        their_logits(peft.PeftModel.from_pretrained(base, tmp_path / "out")), expected, atol=5e-4
    )
    np.testing.assert_allclose(our_logits(load_pretrained(tmp_path / "out"), TOKENS), expected, atol=5e-4)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma3", {"target_modules": "all-linear", "rank_pattern": {"up_proj": 5}, "alpha_pattern": {"q_proj": 1}}),
        ("gemma3", {"target_modules": ["o_proj"], "layers_to_transform": [1], "modules_to_save": ["embed_tokens"]}),
        ("gpt2", {"use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("mixtral", {"target_modules": ["q_proj", "v_proj"]}),
    ],
)
def test_we_give_the_logits_of_what_peft_saves(tmp_path, name, settings):
    import peft
    import torch

    torch.manual_seed(0)
    theirs = peft.get_peft_model(
        their_model(name, tmp_path / "base"), peft.LoraConfig(r=2, task_type="CAUSAL_LM", **settings)
    )
    for weight in (each for each in theirs.parameters() if each.requires_grad):
        torch.nn.init.normal_(weight, std=0.1)
    theirs.save_pretrained(tmp_path / "adapters")
    for model in (load_pretrained(tmp_path / "adapters"), engine_for(tmp_path / "adapters").model):
        np.testing.assert_allclose(our_logits(model, TOKENS), their_logits(theirs), atol=1e-4)
