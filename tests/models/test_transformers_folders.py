"""Folders in the less usual forms that transformers loads, against transformers itself."""

import json

import jax
import numpy as np
import pytest
import tokenizers
from flax import nnx

from tests.data.tokenizers_for_tests import make_tokenizer
from tests.models.recording import TOKENS, their_model, write_recorded
from tests.models.test_transformers import our_logits, their_logits
from tests.models.test_transformers import transformers as transformers
from zerojax.data import Tokenizer
from zerojax.models import load_pretrained, save_pretrained

pytestmark = pytest.mark.hub

PLAIN_ROPE = {"rope_parameters": {"rope_theta": 100.0}}
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "layer_types": None}
MIXED = ["sliding_attention", "full_attention"]
CONFIGS = {
    "ignored": (
        "yarn_betas",
        PLAIN_ROPE
        | {"partial_rotary_factor": 0.5, "rope_interleaved": True, "attention_dropout": 0.1, "sliding_window": 2}
        | {"architectures": ["LLaMAForCausalLM"], "auto_map": {"AutoModel": "own.Model"}, "pretraining_tp": 2}
        | WINDOW,
    ),
    "llama3": (
        "yarn_betas",
        {"rope_scaling": {"type": "llama3", "factor": 4, "low_freq_factor": 1, "high_freq_factor": 4}},
    ),
    "dynamic": ("yarn_betas", {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "hidden_act": "relu2"}),
    "mistral_layers": ("yarn_betas", PLAIN_ROPE | {"model_type": "mistral", "sliding_window": 4, "layer_types": MIXED}),
    "qwen3_layers": ("yarn", WINDOW | {"max_window_layers": 1, "hidden_act": "gelu"}),
    "qwen3_moe_window": ("qwen3_moe", WINDOW),
    "mixtral_jitter": ("mixtral", {"router_jitter_noise": 0.1}),
    "gemma3_cap": ("gemma3", {"attn_logit_softcapping": 0.5, "hidden_activation": "quick_gelu"}),
    "gpt2_scales": (
        "gpt2",
        {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"},
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_means_what_it_means_to_transformers(transformers, tmp_path, name):
    recorded, settings = CONFIGS[name]
    loaded = load_pretrained(write_recorded(tmp_path / "in", recorded, **settings), devices=jax.devices()[:1])
    from_scratch = nnx.clone(loaded)
    from_scratch.config = loaded.config.model_copy(update={"pretrained": None})
    save_pretrained(loaded, tmp_path / "loaded")
    save_pretrained(from_scratch, tmp_path / "scratch")
    ours = our_logits(loaded, TOKENS)
    for folder in ("in", "loaded", "scratch"):
        np.testing.assert_allclose(ours, their_logits(transformers, tmp_path / folder, TOKENS), atol=1e-4)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt2", "gemma3"])
def test_each_way_to_store_the_weights_gives_the_same_model(tmp_path, name):
    import torch

    model = their_model(name).to(torch.bfloat16)
    model.save_pretrained(tmp_path / "usual")
    model.save_pretrained(tmp_path / "as_in_memory", save_original_format=False)
    model.config.save_pretrained(tmp_path / "pickled")
    weights = {key: x.mT.contiguous().mT if x.ndim > 1 else x for key, x in model.state_dict().items()}
    torch.save(weights, tmp_path / "pickled/pytorch_model.bin")
    if model.config.tie_word_embeddings:
        model.base_model.save_pretrained(tmp_path / "headless")
    usual = load_pretrained(tmp_path / "usual")
    for folder in tmp_path.iterdir():
        for ours, expected in zip(*map(jax.tree.leaves, (load_pretrained(folder), usual)), strict=True):
            np.testing.assert_array_equal(ours, expected)


def test_a_multimodal_gemma_is_exported_whole(transformers, tmp_path):
    import torch

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=their_model("gemma3").config, vision_config=vision)
    theirs = transformers.Gemma3ForConditionalGeneration(config).eval()
    torch.manual_seed(0)
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    expected = theirs(torch.tensor(TOKENS)).logits.detach().numpy()
    for is_original in (True, False):
        theirs.save_pretrained(source := tmp_path / f"in-{is_original}", save_original_format=is_original)
        save_pretrained(ours := load_pretrained(source), out := tmp_path / f"out-{is_original}")
        np.testing.assert_allclose(our_logits(ours, TOKENS), expected, atol=1e-4)
        again = transformers.AutoModelForCausalLM.from_pretrained(out)
        torch.testing.assert_close(again.state_dict(), theirs.state_dict(), rtol=0, atol=0)


TEXTS = ["a<plan>b <pad> c", " two  spaces\n\n1234 it'S e\u0301", "<s>x</s> y <|endoftext|><x><mask><unk> z"]
LISTED = {"added_tokens_decoder": {"400": {"content": "<plan>", "lstrip": True, "special": False}}}
TOKENIZERS = {
    "listed": ("byte_level", "llama", LISTED | {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}),
    "older_files": ("byte_level", "llama", {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<s>"}),
    "extra": ("byte_level", "llama", LISTED | {"extra_special_tokens": {"x_token": "<x>"}, "eos_token": "</s>"}),
    "split": ("byte_level", "llama", {"split_special_tokens": True, "additional_special_tokens": ["<x>"]}),
    "gpt2": ("byte_level", "gpt2", {"add_prefix_space": True}),
    "gpt2_vocabulary": ("vocabulary", "gpt2", {"add_bos_token": True}),
    "qwen2": ("byte_level", "qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),
    "qwen3_vocabulary": ("vocabulary", "qwen3", {"tokenizer_class": "Qwen2Tokenizer"}),
    "llama": ("sentencepiece", "llama", {"tokenizer_class": "LlamaTokenizer"}),
    "llama_legacy": ("sentencepiece", "llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
    "llama_no_space": ("sentencepiece", "llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
    "llama_on_bytes": ("byte_level", "llama", {"tokenizer_class": "LlamaTokenizerFast"}),
    "mistral": ("sentencepiece", "mistral", {"tokenizer_class": "LlamaTokenizer"}),
    "gemma": ("sentencepiece", "gemma3_text", {}),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_tokenizer_gives_the_tokens_of_transformers_also_when_saved_for_another_family(transformers, tmp_path, name):
    kind, model_type, settings = TOKENIZERS[name]
    inner = make_tokenizer(folder := tmp_path / "in", "byte_level" if kind == "vocabulary" else kind)
    files = {"tokenizer_config.json": settings, "config.json": {"model_type": model_type}}
    if kind == "vocabulary":
        inner.model.save(str(folder))
        (folder / "tokenizer.json").unlink()
    elif kind == "sentencepiece":
        spec = json.loads(inner.to_str())
        pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
        spec["model"]["vocab"] |= {piece: 400 + index for index, piece in enumerate(pieces)}
        tokenizers.Tokenizer.from_str(json.dumps(spec)).save(str(folder / "tokenizer.json"))
    if name in ("older_files", "listed"):
        files["added_tokens.json"] = {"<plan>": 400}
        files["special_tokens_map.json"] = {"eos_token": {"content": "</s>"}, "additional_special_tokens": ["<x>"]}
    for file, contents in files.items():
        (folder / file).write_text(json.dumps(contents))
    ours = Tokenizer(folder)
    for other in ("llama", "mistral", "gpt2"):
        (out := tmp_path / other).mkdir()
        ours.save(out, {"model_type": other})
        (out / "config.json").write_text(json.dumps({"model_type": other}))
    for each in sorted(tmp_path.iterdir()):
        theirs = transformers.AutoTokenizer.from_pretrained(each)
        assert [ours.encode(text) for text in TEXTS] == theirs(TEXTS)["input_ids"], each
        assert (ours.special, ours.size) == (theirs.special_tokens_map, len(theirs)), each


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_tokenizer_agrees(transformers, name):
    ours, theirs = Tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    assert [ours.encode(text) for text in TEXTS] == theirs(TEXTS)["input_ids"]
    assert (ours.special, ours.chat_template) == (theirs.special_tokens_map, theirs.chat_template)
