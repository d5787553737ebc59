"""Fine-tunes Google's ViT-Base, a PyTorch module, to tell the direction of stripes, and hands the weights back.

pip install ".[transformers]" && python examples/torch_vit.py
"""

import numpy as np
import optax
import torch
import transformers

import zerojax
from zerojax.models import from_torch


def pictures(seed):
    """Noisy stripes in one of four directions. ViT interpolates its positions for pictures as small as these."""
    random = np.random.default_rng(seed)
    labels, (x, y) = random.integers(4, size=16), np.indices((48, 48))
    across = np.stack([x, y, x + y, x - y])[labels, None]
    stripes = np.sin(across * random.uniform(0.3, 1, (16, 1, 1, 1)))
    return {"image": np.float32(stripes + random.normal(0, 0.3, (16, 3, 48, 48))), "label": labels}


def loss_fn(model, batch, key):
    logits = model(batch["image"], interpolate_pos_encoding=True).logits
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()


def main():
    torch.manual_seed(0)
    vit = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224", num_labels=4, ignore_mismatched_sizes=True
    ).train()

    config = {"model": {"lora": {"rank": 4, "also_train": ["classifier/*"]}}, "optimizer": {"lr": 3e-3}}
    engine = zerojax.initialize(from_torch(vit), loss_fn, config)
    losses = [float(engine.step(pictures(step))["loss"]) for step in range(12)]
    print(engine.summary())

    vit.load_state_dict(engine.model.state_dict())
    held_out = pictures(99)
    guesses = vit.eval()(torch.tensor(held_out["image"]), interpolate_pos_encoding=True).logits.argmax(-1)
    accuracy = np.mean(guesses.numpy() == held_out["label"])
    print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}; in PyTorch, the held-out accuracy is {accuracy:.0%}")
    return losses


if __name__ == "__main__":
    main()
