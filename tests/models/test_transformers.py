"""Against transformers itself, there and back."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

from tests.common import finish, start_python
from tests.data.opening import dataset, everything, json_lines
from tests.data.test_formats import CHAT
from tests.data.tokenizers_for_tests import make_tokenizer
from tests.models import recording
from zerojax.models import generate, load_pretrained, save_pretrained
from zerojax.train import train as run

pytestmark = pytest.mark.hub

SMOL = "HuggingFaceTB/SmolLM2-135M"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32},
    },
    "mistral": {"sliding_window": 5, "head_dim": 16, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": {"tie_word_embeddings": True, "rope_theta": 1e6},
    "qwen3_moe": {
        "head_dim": 16,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 12,
        "norm_topk_prob": True,
    },
}


@pytest.fixture
def transformers():
    import transformers

    return transformers


def their_logits(transformers, folder, tokens):
    import torch

    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not any(report.values())
    return model(torch.tensor(tokens)).logits.detach().numpy()


def our_logits(model, tokens):
    return jax.jit(lambda model: model(tokens))(model)


@pytest.mark.parametrize("architecture", VARIANTS)
def test_a_random_model_agrees_as_loaded_and_as_exported_after_lora(transformers, train, tmp_path, architecture):
    import torch

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=400, num_hidden_layers=2, **sizes, **VARIANTS[architecture]
    )
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    theirs.save_pretrained(tmp_path / "in", max_shard_size="20KB")
    make_tokenizer(tmp_path / "in")
    tokens = np.random.default_rng(0).integers(400, size=(2, 48))
    before = their_logits(transformers, "in", tokens)
    np.testing.assert_allclose(our_logits(load_pretrained("in"), tokens), before, atol=1e-4)

    engine = run(
        "model.pretrained=in",
        "model.lora.rank=2",
        "optimizer.lr=0.1",
        "run.steps=3",
        "run.export=out",
        "eval.every=0",
        "sample.tokens=0",
    )
    after = their_logits(transformers, "out", tokens)
    np.testing.assert_allclose(our_logits(engine.model, tokens), after, atol=1e-4)
    assert np.abs(after - before).max() > 0.01


@pytest.mark.parametrize("name", ["gpt2", "gemma3"])
def test_a_model_agrees_as_exported_after_lora_with_a_grown_vocabulary(transformers, train, tmp_path, name):
    recording.their_model(name).save_pretrained(tmp_path / "in", max_shard_size="20KB")
    settings = ["model.lora={rank: 2, also_train: embed/*}", "data.tokenizer=bytes", "data.sequence_length=32"]
    settings += ["optimizer.lr=0.1", "run.steps=3", "run.export=out", "eval.every=0", "sample.tokens=0"]
    engine, tokens = run("model.pretrained=in", *settings), np.random.default_rng(0).integers(256, size=(2, 48))
    np.testing.assert_allclose(our_logits(engine.model, tokens), their_logits(transformers, "out", tokens), atol=1e-4)


@pytest.mark.parametrize("name", recording.VARIANTS)
def test_a_model_agrees_as_loaded_and_as_exported_with_and_without_its_first_config(transformers, tmp_path, name):
    recording.their_model(name).save_pretrained(tmp_path / "in")
    loaded = load_pretrained(tmp_path / "in", devices=jax.devices()[:1])
    from_scratch = nnx.clone(loaded)
    from_scratch.config = loaded.config.model_copy(update={"pretrained": None})
    save_pretrained(loaded, tmp_path / "loaded")
    save_pretrained(from_scratch, tmp_path / "scratch")
    ours = our_logits(loaded, recording.TOKENS)
    for folder in ("in", "loaded", "scratch"):
        np.testing.assert_allclose(ours, their_logits(transformers, tmp_path / folder, recording.TOKENS), atol=1e-4)


def test_a_model_trained_from_scratch_on_bytes_loads_with_its_tokenizer(transformers, train):
    assert train("run.steps=3", "model.architecture=mistral", "run.export=out")[0] == 0
    tokens = np.array([transformers.AutoTokenizer.from_pretrained("out")("naïve text\n")["input_ids"]])
    assert bytes(tokens[0].tolist()).decode() == "naïve text\n"
    np.testing.assert_allclose(
        our_logits(load_pretrained("out"), tokens), their_logits(transformers, "out", tokens), atol=1e-5
    )


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_a_published_model_agrees(transformers, name):
    tokens = np.array([transformers.AutoTokenizer.from_pretrained(name)("The capital of France is")["input_ids"]])
    ours = our_logits(load_pretrained(name, devices=jax.devices()[:2]), tokens)
    np.testing.assert_allclose(ours, their_logits(transformers, name, tokens), atol=1e-3, rtol=0)


def test_a_chat_has_the_tokens_that_transformers_gives_it(transformers, tmp_path):
    name, path = f"{SMOL}-Instruct", json_lines(tmp_path / "a.jsonl", {"messages": CHAT[1:]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    expected = tokenizer.apply_chat_template(CHAT[1:], return_dict=False)
    data = dataset(path, f"data.tokenizer={name}", f"data.sequence_length={len(expected) - 1}", vocab_size=49152)
    (part,) = data.training.rows.corpus.parts
    assert part.read(0, len(part))[0].tolist() == expected
    batch = everything(data.training)
    assert tokenizer.decode(batch["targets"][batch["mask"]]) == " yes <|im_end|>user\nyes é<|im_end|>"


@pytest.mark.long
def test_the_documented_fine_tuning_lowers_the_held_out_loss_and_transformers_generates_from_it(transformers, tmp_path):
    command = ["-m", "zerojax.train", "configs/smollm2.yaml", "run.steps=3", "eval.max_rows=4", "sample.tokens=0"]
    status, output = finish(start_python(*command, cwd=tmp_path, devices=2, environment={"XLA_FLAGS": ""}), 600)
    assert status == 0, output
    first, last = (json.loads(line)["loss"] for line in (tmp_path / "runs/smollm2/eval.jsonl").read_text().splitlines())
    assert last < first
    out = tmp_path / "runs/smollm2/export"
    prompt = transformers.AutoTokenizer.from_pretrained(out)("A list comprehension", return_tensors="pt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out).generate(**prompt, max_new_tokens=5).numpy()
    ours = load_pretrained(out, devices=jax.devices()[:1])
    assert generate(ours, theirs[0, :-5], 5) == theirs[0, -5:].tolist()
    np.testing.assert_allclose(our_logits(ours, theirs), their_logits(transformers, out, theirs), atol=1e-3, rtol=0)
