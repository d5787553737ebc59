"""Records the logits of tiny GPT-2, Gemma 3, YaRN and expert models of transformers, for test_families.py.

Run it with PyTorch and transformers installed: python -m tests.models.recording
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from tests.fixtures.record_transformers import TOKENS, draw_weights

MODELS = Path(__file__).with_name("recorded_models.json")
LOGITS = Path(__file__).with_name("recorded_logits.npz")

_SIZES = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
_SIZES |= {"head_dim": 16, "num_hidden_layers": 2, "max_position_embeddings": 256, "rope_theta": 100.0}
_GEMMA = _SIZES | {"num_hidden_layers": 3, "sliding_window": 5, "query_pre_attn_scalar": 6, "rope_local_base_freq": 30}
_GPT2 = {"n_layer": 2, "n_embd": 24, "n_head": 4, "n_positions": 48, "bos_token_id": 0, "eos_token_id": 0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

# Each is a `config.json` as transformers 4 writes it.
VARIANTS = {
    "gpt2": ("gpt2", _GPT2),
    "gpt2_untied": ("gpt2", _GPT2 | {"n_head": 8, "n_inner": 20, "tie_word_embeddings": False}),
    "gemma3": (
        "gemma3_text",
        _GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma3_yarn": (
        "gemma3_text",
        _GEMMA
        | {"layer_types": ["full_attention", *["sliding_attention"] * 2], "rope_scaling": _YARN}
        | {"attention_bias": True, "tie_word_embeddings": False},
    ),
    "yarn": ("qwen3", _SIZES | {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
    "yarn_betas": (
        "llama",
        _SIZES | {"rope_scaling": _YARN | {"beta_fast": 6, "beta_slow": 2, "truncate": False, "attention_factor": 0.8}},
    ),
    "yarn_mscale": ("llama", _SIZES | {"rope_scaling": _YARN | {"factor": None, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    "mixtral": ("mixtral", _SIZES | {"num_local_experts": 4, "sliding_window": 9}),
    "qwen3_moe": ("qwen3_moe", _SIZES | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 12}),
}


def their_model(name, vocab_size=19):
    """A model of transformers in which every weight is random."""
    import transformers

    model_type, settings = VARIANTS[name]
    config = transformers.AutoConfig.for_model(model_type, vocab_size=vocab_size, **json.loads(json.dumps(settings)))
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        weights = draw_weights(_stored_shapes(folder))
        safetensors.numpy.save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})
        return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def _stored_shapes(folder):
    """In memory, transformers joins a layer's experts into one tensor. In files they are apart."""
    return {key: list(x.shape) for key, x in safetensors.numpy.load_file(Path(folder, "model.safetensors")).items()}


def write_recorded(folder, name, rename=lambda tensors: tensors, **settings):
    """Writes the folder of a recorded model, and returns it."""
    recorded = json.loads(MODELS.read_text())[name]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(recorded["config"] | settings))
    safetensors.numpy.save_file(rename(draw_weights(recorded["shapes"])), folder / "model.safetensors")
    return folder


def main():
    import torch

    models, logits = {}, {}
    for name in VARIANTS:
        model = their_model(name)
        logits[name] = model(torch.from_numpy(TOKENS)).logits.detach().numpy()
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            shapes = _stored_shapes(folder)
        models[name] = {"config": json.loads(model.config.to_json_string()), "shapes": shapes}
    MODELS.write_text(json.dumps(models) + "\n")
    np.savez(LOGITS, **logits)


if __name__ == "__main__":
    main()
