"""Fine-tunes a language model, tunes it on preferences with DPO, and exports it for transformers.

    python examples/dpo.py                              # a toy model from scratch
    python examples/dpo.py HuggingFaceTB/SmolLM2-135M

The fine-tuning data answers half of its questions politely and half curtly. DPO then prefers the polite answers.
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx

import zerojax
from zerojax.models import Llama, generate, language_model_loss, load_pretrained, save_pretrained

THINGS = ["tea", "map", "key", "pen", "hat", "cup", "bag", "box", "jam", "mug", "oar", "fan"]
ANSWERS = ("Of course, here.", "No. Go away.")  # the chosen one, and the rejected one


def pairs(tokenizer, things):
    """Two rows for each thing. The mask counts only the answers."""
    prompts = [tokenizer.encode(f"Pass the {thing}?\n") for thing in things]
    rows = [(prompt, tokenizer.encode_all([answer])[0]) for prompt in prompts for answer in ANSWERS]
    ids, mask = np.zeros((2, len(rows), max(len(prompt) + len(answer) for prompt, answer in rows)), np.int32)
    for row, (prompt, answer) in enumerate(rows):
        ids[row, : len(prompt) + len(answer)] = [*prompt, *answer]
        mask[row, len(prompt) : len(prompt) + len(answer)] = 1
    return {"tokens": ids[:, :-1], "targets": ids[:, 1:], "mask": mask[:, 1:]}


def log_likelihoods(model, batch):
    losses = optax.softmax_cross_entropy_with_integer_labels(model(batch["tokens"]), batch["targets"])
    return -(losses * batch["mask"]).sum(1)


def dpo_loss(model, batch, key):
    rewards = batch["beta"] * (log_likelihoods(model, batch) - log_likelihoods(batch["reference"], batch))
    margins = rewards[0::2] - rewards[1::2]
    return -jax.nn.log_sigmoid(margins).mean(), {"preferred": zerojax.Sum((margins > 0).sum())}


def main(name=None, out="dpo-model"):
    tokenizer, toy = zerojax.data.Tokenizer(name or "bytes"), zerojax.load_config("model.layers=2", "model.width=32")
    training, held_out = pairs(tokenizer, THINGS[:8]), pairs(tokenizer, THINGS[8:])
    steps, rate = (4, 1e-4) if name else (60, 1e-2)

    def build():
        return load_pretrained(name) if name else Llama(toy.model, nnx.Rngs(0))

    tuned = zerojax.initialize(build, language_model_loss, {"optimizer": {"name": "adamw", "lr": rate}})
    print("fine-tuning loss", np.round([float(tuned.step(training)["loss"]) for _ in range(steps)], 3)[[0, -1]])

    reference = tuned.model
    config = {"optimizer": {"name": "adamw", "lr": rate / 10}, "batch": {"microbatches": 2, "group": 2}}
    engine = zerojax.initialize(reference, dpo_loss, config)
    shared, losses = {"reference": zerojax.Shared(reference), "beta": 0.5}, []
    for updates in (0, min(steps, 10)):
        for _ in range(updates):
            engine.step(training | shared)
        result = engine.evaluate(held_out | shared)
        losses.append(float(result["loss"]))
        print(f"after {updates} steps: held-out DPO loss {losses[-1]:.3f}, {result['preferred']} of 4 pairs preferred")

    prompts = [tokenizer.encode(f"Pass the {thing}?\n") for thing in THINGS[8:]]
    answers = generate(engine.model, prompts, len(tokenizer.encode_all(ANSWERS[:1])[0]))
    print([tokenizer.decode(answer) for answer in answers])
    save_pretrained(engine, out, tokenizer=None if name else tokenizer, overwrite=True)
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
