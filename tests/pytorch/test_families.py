"""Families that are not built in, against transformers."""

import json
import re

import numpy as np
import pytest

from tests.common import SGD, assert_close, make
from tests.data.opening import json_lines
from tests.data.tokenizers_for_tests import make_tokenizer
from tests.lora.test_any_model import with_random_b
from tests.models.test_transformers import our_logits
from tests.train.runs import logged
from zerojax import ConfigError
from zerojax.models import foreign, generate, language_model_loss, load_pretrained, resolve, save_pretrained
from zerojax.train import train as run

pytestmark = pytest.mark.hub

SIZES = {"vocab_size": 400, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 4.0]}
FAMILIES = {
    "phi3": {"rope_parameters": LONG, "original_max_position_embeddings": 8, "max_position_embeddings": 64},
    "olmo3": WINDOWS,
    "smollm3": {"no_rope_layers": [1, 0], "tie_word_embeddings": True},
    "gemma2": WINDOWS | {"head_dim": 8, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma4_text": WINDOWS
    | {"head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 4},
    "qwen3_5_text": LINEAR | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]},
    "gpt_oss": WINDOWS | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "mamba": {"state_size": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},  # whose experts are saved one by one
}
LAYOUTS = {
    "phi3": (2, ["mesh.context=2"]),
    "olmo3": (4, ["pipeline.stages=2", "batch.microbatches=2"]),
    "smollm3": (4, ["mesh.tensor=2"]),
    "gpt_oss": (4, ["mesh.expert=2"]),
}


def their_model(name, folder, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | FAMILIES[name] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    make_tokenizer(folder)
    return model.eval()


def their_logits(model, tokens):
    import torch
    import transformers

    if not isinstance(model, torch.nn.Module):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            model, output_loading_info=True, attn_implementation="eager"
        )
        assert not any(report.values())
    return model.eval()(torch.tensor(tokens)).logits


@pytest.mark.parametrize("name", FAMILIES)
def test_the_loss_the_gradients_and_the_export_are_those_of_transformers(tmp_path, name):
    import torch

    theirs, is_recurrent = their_model(name, tmp_path / "in"), name in ("qwen3_5_text", "mamba")
    lengths = [70] if is_recurrent else [14, 10]
    text = np.random.default_rng(0).integers(400, size=(2, 4, sum(lengths)))
    batch = {"tokens": text[0], "targets": text[1]}
    logits = torch.cat([their_logits(theirs, part) for part in np.split(text[0], np.cumsum(lengths)[:-1], 1)], 1)
    (loss := torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(text[1]).flatten())).backward()
    torch.optim.SGD(theirs.parameters(), lr=1.0).step()

    devices, layout = LAYOUTS.get(name, (1, []))
    engine = make(lambda: load_pretrained(tmp_path / "in"), language_model_loss, SGD, *layout, devices=devices)
    packed = batch | {"segments": np.repeat([range(len(lengths))] * 4, lengths, 1)}
    if is_recurrent:
        with pytest.raises(ConfigError, match="cannot keep the documents of a row apart"):
            engine.step(packed)
    assert float(engine.step(batch if is_recurrent else packed)["loss"]) == pytest.approx(loss.item(), abs=1e-5)
    assert_close(engine.params, {x.replace(".", "/"): y.detach() for x, y in theirs.named_parameters()}, 5e-5)
    layers = "backbone/layers" if name == "mamba" else "model/layers"
    assert re.search(f"layers: .*{layers}/0.*{layers}/1", engine.summary())
    save_pretrained(engine, tmp_path / "out")
    np.testing.assert_allclose(*(their_logits(x, text[0]).detach() for x in (tmp_path / "out", theirs)), atol=2e-3)


def test_the_trainer_tunes_adapters_on_nf4_resumes_samples_and_exports(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    their_model("qwen3_5_text", tmp_path / "in")
    json_lines(tmp_path / "data.jsonl", *({"text": f"The sum of {n} and 1 is {n + 1}."} for n in range(40)))
    settings = [
        "model={pretrained: in, lora: 2}",
        "precision.frozen=nf4",
        "data={path: data.jsonl, sequence_length: 32}",
    ]
    settings += ["batch.size=8", "eval.every=0", "report={rows: 8, tensorboard: false}", "optimizer.lr=0.01"]
    run(*settings, "run={steps: 1, dir: run}", "sample.tokens=0")
    assert "document 2" not in capsys.readouterr().out
    engine = run(*settings, "run={steps: 2, dir: run, export: out}", "sample={tokens: 3, temperature: 0}")
    tokens = [5, 6, 7]
    tokens += generate(engine.model, tokens, 3)
    theirs = their_logits("out", [tokens]).detach()
    np.testing.assert_allclose(our_logits(engine.model, np.array([tokens])), theirs, atol=1e-4)
    assert theirs[0, 2:-1].argmax(-1).tolist() == tokens[3:]
    assert (tmp_path / "run/sample.txt").exists()


def test_adapters_go_to_peft_and_come_back_and_pairs_train_them(tmp_path):
    import peft

    base, tokens = their_model("smollm3", tmp_path / "in"), np.arange(16).reshape(2, 8)
    config = resolve({"model": {"pretrained": tmp_path / "in", "lora": {"rank": 2, "alpha": 5}}})
    engine = make(lambda: load_pretrained(tmp_path / "in", config), language_model_loss, config)
    assert "forms the merged" not in with_random_b(engine, {"tokens": tokens, "targets": tokens})
    save_pretrained(engine, tmp_path / "out", adapters=True)
    theirs = their_logits(peft.PeftModel.from_pretrained(base, tmp_path / "out"), tokens).detach()
    for model in (engine.model, load_pretrained(tmp_path / "out")):
        np.testing.assert_allclose(our_logits(model, tokens), theirs, atol=1e-4)

    pairs = json_lines(tmp_path / "pairs.jsonl", *[{"prompt": "Is it", "chosen": " so", "rejected": " not"}] * 8)
    settings = {"model": {"pretrained": tmp_path / "out"}, "data": {"path": pairs, "sequence_length": 8}}
    run(settings, {"run": {"steps": 2, "dir": tmp_path / "run"}}, "batch.size=8", "eval.every=0", "sample.tokens=0")
    first, second = logged(tmp_path / "run")
    assert second["margin"] > first["margin"] != 0


def test_mambas_adapters_are_those_that_peft_applies(tmp_path):
    import peft

    base, tokens = their_model("mamba", tmp_path / "in"), np.arange(16).reshape(2, 8)
    engine = make(lambda: load_pretrained(tmp_path / "in"), language_model_loss, "model.lora.rank=2")
    with_random_b(engine, {"tokens": tokens, "targets": tokens})
    save_pretrained(engine, tmp_path / "out", adapters=True)
    theirs = their_logits(peft.PeftModel.from_pretrained(base, tmp_path / "out"), tokens).detach()
    np.testing.assert_allclose(our_logits(engine.model, tokens), theirs, atol=1e-4)
    engine = make(lambda: load_pretrained(tmp_path / "in"), language_model_loss, "model.lora.targets=dt_proj")
    with pytest.raises(ConfigError, match=r"peft has no place for the adapters of .*dt_proj"):
        save_pretrained(engine, tmp_path / "other", adapters=True)


@pytest.mark.parametrize(
    ("name", "changes", "can_pack"),
    [
        ("gemma4_text", {"num_kv_shared_layers": 12}, True),
        ("deepseek_v3", {}, True),
        ("bloom", {}, False),
        ("bamba", {"attn_layer_indices": [1]}, False),  # whose two kinds of heads must both fit its width
    ],
)
def test_a_config_of_full_size_is_checked_on_a_tiny_copy(tmp_path, name, changes, can_pack):
    import transformers

    transformers.AutoConfig.for_model(name, **changes).save_pretrained(tmp_path)
    assert foreign.pretrained(str(tmp_path)).source.can_pack == can_pack


def test_a_wrong_translation_is_refused(tmp_path, monkeypatch):
    from zerojax.pytorch import operations

    their_model("olmo3", tmp_path, rms_norm_eps=2e-5)
    monkeypatch.setitem(operations.OWN, operations.aten.rsqrt.default, lambda x: 1.01 * x**-0.5)
    with pytest.raises(ConfigError, match="cannot train model_type 'olmo3': it differs from PyTorch's in the logits"):
        load_pretrained(tmp_path)


def test_code_in_a_folder_is_never_run_and_unread_keys_are_refused(tmp_path):
    their_model("olmo3", tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    settings = json.loads((tmp_path / "config.json").read_text()) | {"auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert resolve({"model": {"pretrained": tmp_path}}).model.architecture == "transformers"
    with pytest.raises(ConfigError, match=r"does not read model.dropout"):
        resolve({"model": {"pretrained": tmp_path, "dropout": 0.1}})
    (tmp_path / "config.json").write_text(json.dumps(settings | {"model_type": "own"}))
    with pytest.raises(ConfigError, match=r"model_type 'own' is not built in, and transformers .* has no such"):
        resolve({"model": {"pretrained": tmp_path}})
