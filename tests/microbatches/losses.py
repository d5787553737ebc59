"""Losses as people write them, each with the number of forward passes that microbatches should need for it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.common import normal
from zerojax import Loss, Max, PerRow, Sum

ROWS, LENGTH, WIDTH = 16, 3, 6
MODEL = {
    "h": [{name: 0.4 * x for name, x in normal(i, up=(WIDTH, 10), down=(10, WIDTH)).items()} for i in range(2)],
    "head": 0.5 * normal(2, w=(WIDTH, WIDTH))["w"],
    "temperature": np.float32(0.3),
}
BATCH = normal(3, x=(ROWS, LENGTH, WIDTH), y=(ROWS, LENGTH, WIDTH)) | {
    # With 2 or 4 microbatches, the second is all padding.
    "mask": (np.arange(LENGTH) < np.array([3, 0, 1, 0, 2, 0, 1, 0] * 2)[:, None]).astype(np.float32),
    "label": np.random.default_rng(4).integers(0, WIDTH, ROWS).astype(np.int32),
}


def outputs(model, x):
    for layer in model["h"]:
        x = x + jnp.tanh(x @ layer["up"]) @ layer["down"]
    return x @ model["head"]


def errors(model, batch):
    return jnp.square(outputs(model, batch["x"]) - batch["y"]).mean(-1)


def features(model, batch):
    return outputs(model, batch["x"]).mean(1)


def scores(model, batch):
    return features(model, batch)[:, 0]


def ratio(values, mask):
    return (values * mask).sum() / mask.sum()


def penalty(model):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(model))


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def contrastive(model, batch):
    logits = jnp.exp(model["temperature"]) * features(model, batch) @ batch["y"][:, 0].T
    labels = jnp.arange(len(logits))
    loss = cross_entropy(logits, labels).mean() + cross_entropy(logits.T, labels).mean()
    return loss, {"right": Sum((logits.argmax(1) == labels).sum()), "rank": PerRow((logits > 0).sum(1))}


def in_chunks(model, batch):
    def add(total, chunk):
        return total + cross_entropy(chunk[0] @ model["head"], chunk[1]).sum(), None

    chunks = features(model, batch).reshape(2, -1, WIDTH), batch["label"].reshape(2, -1)
    return jax.lax.scan(add, 0.0, chunks)[0] / len(batch["label"])


def barlow(model, batch):
    z = jax.nn.standardize(features(model, batch), axis=0)
    return jnp.sum((z.T @ z / len(z) - jnp.eye(WIDTH)) ** 2)


def balance(model, batch):
    gates = jax.nn.softmax(outputs(model, batch["x"])).reshape(-1, WIDTH)
    return errors(model, batch).mean() + jnp.sum(gates.mean(0) * jax.nn.one_hot(gates.argmax(1), WIDTH).mean(0))


def prototypes(model, batch):
    z = features(model, batch)
    centres = jax.ops.segment_sum(z, batch["label"], WIDTH) / (jnp.bincount(batch["label"], length=WIDTH) + 1)[:, None]
    return cross_entropy(z @ centres.T, batch["label"]).mean()


def mixup(model, batch):
    return errors(model, {name: 0.7 * batch[name] + 0.3 * batch[name][::-1] for name in "xy"}).mean()


def with_metrics(model, batch):
    each = errors(model, batch)
    metrics = {"rmse": jnp.sqrt(each.mean()), "spread": each.std(), "masked": ratio(each, batch["mask"])}
    metrics |= {"worst": each.max(), "best": each.min(), "any": (each > 9).any(), "median": jnp.median(each)}
    return each.mean(), metrics | {"largest": Max(each.max()), "each": PerRow(each), "ones": Sum(each.size)}


def picked_positions(model, batch):
    flat = outputs(model, batch["x"]).reshape(-1, WIDTH)
    return jnp.mean(flat[jnp.arange(len(batch["x"])) * LENGTH + batch["label"] % LENGTH] ** 2)


# Sums that add up as they are, which the first trace shows.
PLAIN = {
    "mean": lambda m, b: errors(m, b).mean(),
    "counted": lambda m, b: Loss((errors(m, b) * b["mask"]).sum(), b["mask"].sum()),
    "indexed": lambda m, b: -jax.nn.log_softmax(features(m, b))[jnp.arange(len(b["x"])), b["label"]].mean(),
    "accuracy": lambda m, b: (
        cross_entropy(features(m, b), b["label"]).mean(),
        {"accuracy": (features(m, b).argmax(1) == b["label"]).mean(), "score": PerRow(scores(m, b))},
    ),
    "one hot": lambda m, b: optax.softmax_cross_entropy(features(m, b), jax.nn.one_hot(b["label"], WIDTH)).mean(),
    "mapped": lambda m, b: jax.lax.map(lambda row: errors(m, row).sum(), b).mean(),
    "checkpointed": lambda m, b: jax.checkpoint(lambda m: errors(m, b).mean())(m),
}
ONE_PASS = {
    "masked": lambda m, b: ratio(errors(m, b), b["mask"]),
    "sum": lambda m, b: errors(m, b).sum() / 50,
    "sum over a number that is a microbatch's rows": lambda m, b: scores(m, b).sum() / 4,
    "mean by hand": lambda m, b: (errors(m, b) / b["mask"].size).sum(),
    "mean and penalty": lambda m, b: errors(m, b).mean() + 0.01 * penalty(m),
    "sum and penalty": lambda m, b: Loss(errors(m, b).sum() + penalty(m), b["mask"].size),
    "ratio as a Loss": lambda m, b: Loss(ratio(errors(m, b), b["mask"])),
    "two ratios": lambda m, b: ratio(errors(m, b), b["mask"]) + jnp.mean(errors(m, b) ** 2, where=b["mask"] < 1),
    "normalised mask": lambda m, b: (errors(m, b) * (b["mask"] / jnp.maximum(b["mask"].sum(), 1))).sum(),
    "learnt weight": lambda m, b: jnp.exp(-m["temperature"]) * ratio(errors(m, b), b["mask"]) + m["temperature"],
    "replay": lambda m, b: (jnp.exp(b["y"][..., 0]) / jnp.exp(b["y"][..., 0]).max() * errors(m, b)).mean(),
    "advantages": lambda m, b: (jax.nn.standardize(b["y"][:, 0, 0]) * scores(m, b)).mean(),
    "first rows": lambda m, b: ((jnp.arange(len(b["x"])) < 3) * scores(m, b)).mean(),
    "scaled by the rows": lambda m, b: (errors(m, b) * (len(b["x"]) / 100)).mean(),
    "counted ones": lambda m, b: ratio(errors(m, b), jnp.ones_like(b["mask"])),
    "root": lambda m, b: jnp.sqrt(errors(m, b).mean()),
    "confident": lambda m, b: ratio(errors(m, b), errors(m, b) < 2),
    "whitened inputs": lambda m, b: errors(m, b | {"x": jax.nn.standardize(b["x"], axis=0)}).mean(),
    "margin": lambda m, b: jnp.mean(features(m, b).at[jnp.arange(len(b["x"])), b["label"]].add(-0.5) ** 2),
    "masked under a checkpoint": lambda m, b: jax.checkpoint(lambda e: ratio(e, b["mask"]))(errors(m, b)),
    "in chunks": in_chunks,
    "mixup": mixup,
    "metrics": with_metrics,
}
TWO_PASSES = {
    "contrastive": contrastive,
    "contrastive by map": lambda m, b: (
        -jnp.diag(jax.nn.log_softmax(jax.lax.map(lambda row: b["y"][:, 0] @ row, features(m, b)))).mean()
    ),
    "with itself": lambda m, b: jnp.mean(jnp.tanh((z := features(m, b)) @ z.T)),
    "distances": lambda m, b: jnp.mean(((z := features(m, b))[:, None] - z[None]) ** 2),
    "halves": lambda m, b: -jax.nn.log_sigmoid(jnp.subtract(*jnp.split(scores(m, b), 2))).mean(),
    "pairs without a group": lambda m, b: -jax.nn.log_sigmoid((s := scores(m, b))[0::2] - s[1::2]).mean(),
    "rolled into a head": lambda m, b: jnp.mean(jnp.tanh(((z := features(m, b)) * jnp.roll(z, 1, 0)) @ m["head"])),
    "hardest": lambda m, b: jax.lax.top_k(errors(m, b).ravel(), len(b["x"]))[0].mean(),
    "largest": lambda m, b: features(m, b).max(0).sum(),
    "dice": lambda m, b: 1 - 2 * ((p := jax.nn.sigmoid(errors(m, b))) * b["mask"]).sum() / (p.sum() + b["mask"].sum()),
    "running": lambda m, b: jnp.mean(jax.lax.cumlogsumexp(scores(m, b))),
    "loop over rows": lambda m, b: sum((i + 1) * jnp.sin(score) for i, score in enumerate(scores(m, b))) / 50,
    "flat positions": picked_positions,
    "with a queue": lambda m, b: jnp.concatenate([scores(m, b), jnp.ones(16)]).mean() ** 2,
    "diagonal": lambda m, b: features(m, b)[(rows := jnp.arange(len(b["x"]))), rows // 3].mean() ** 2,
    "barlow": barlow,
    "balance": balance,
    "prototypes": prototypes,
}
IN_GROUPS_OF_TWO = {
    "stride": TWO_PASSES["pairs without a group"],
    "reshaped": lambda m, b: jnp.mean(jax.nn.softmax(scores(m, b).reshape(-1, 2)) ** 2),
    "partner": lambda m, b: jnp.mean(jnp.tanh((s := scores(m, b)) - s[jnp.arange(len(s)) ^ 1]) * s),
}
LOSSES = PLAIN | ONE_PASS | TWO_PASSES
