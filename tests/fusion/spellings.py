"""Attention and losses as people spell them out, each with what the summary should say of it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

ROWS, LENGTH, HEADS, KEY_HEADS, HEAD_WIDTH, WIDTH, VOCABULARY = 4, 32, 4, 2, 8, 12, 136


def repeated(k, v):
    return (jnp.repeat(x, HEADS // x.shape[2], 2) for x in (k, v))


def by_hand(change, weigh=jax.nn.softmax):
    """`change(scores, batch)` comes before the softmax."""

    def attend(q, k, v, batch):
        k, v = repeated(k, v)
        scores = change(jnp.einsum("bqhd,bkhd->bhqk", q, k) / HEAD_WIDTH**0.5, batch)
        return jnp.einsum("bhqk,bkhd->bqhd", weigh(scores), v)

    return attend


def causal():
    return jnp.tril(jnp.ones((LENGTH, LENGTH), bool))


def distance():
    return jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)


def of_keys(flags):
    return flags[:, None, None, :]


def same_segment(batch):
    return (batch["segments"][:, :, None] == batch["segments"][:, None])[:, None]


def hide(visible, fill=-1e30):
    return by_hand(lambda scores, batch: jnp.where(visible(batch), scores, fill))


def manual_softmax(scores):
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def keys_first(q, k, v, batch):
    scores = jnp.einsum("bkhd,bqhgd->kbqgh", k, q.reshape(*q.shape[:2], KEY_HEADS, -1, HEAD_WIDTH)) * 0.7
    weights = jax.nn.softmax(jnp.where(causal().T[:, None, :, None, None], scores, -jnp.inf), axis=0)
    return jnp.einsum("kbqgh,bkhd->bqhgd", weights, v).reshape(q.shape)


def merged_heads(q, k, v, batch):
    q, k, v = (x.transpose(0, 2, 1, 3).reshape(-1, LENGTH, HEAD_WIDTH) for x in (q, *repeated(k, v)))
    scores = (q @ k.mT).reshape(-1, HEADS, LENGTH, LENGTH) + jnp.where(same_segment(batch), 0, -1e9)
    out = jax.nn.softmax(scores.reshape(-1, LENGTH, LENGTH)) @ v
    return out.reshape(-1, HEADS, LENGTH, HEAD_WIDTH).transpose(0, 2, 1, 3)


def by_flax(q, k, v, batch):
    masks = (
        linen.make_causal_mask(batch["tokens"]),
        linen.make_attention_mask(batch["left"], batch["left"]),
        linen.make_attention_mask(batch["segments"], batch["segments"], jnp.equal),
    )
    return linen.dot_product_attention(q, *repeated(k, v), mask=linen.combine_masks(*masks))


def by_equinox(q, k, v, batch):
    def head(q, k, v):
        return eqx.nn._attention.dot_product_attention(q, k, v, causal())

    return jax.vmap(jax.vmap(head, 1, 1))(q, *repeated(k, v))


def with_dropout(q, k, v, batch):
    options = {"dropout_rate": 0.3, "dropout_rng": batch["key"], "deterministic": False, "broadcast_dropout": False}
    return linen.dot_product_attention(q, *repeated(k, v), mask=causal(), **options)


def in_a_checkpoint(q, k, v, batch):
    mask = nnx.make_causal_mask(batch["tokens"])
    return jax.checkpoint(lambda q, k, v, mask: nnx.dot_product_attention(q, *repeated(k, v), mask=mask))(q, k, v, mask)


def in_a_scan(q, k, v, batch):
    mask = causal() & same_segment(batch)
    step = jax.checkpoint(lambda q, _: (jax.nn.dot_product_attention(q, k, v, mask=mask), None))
    return jax.lax.scan(step, q, length=2)[0]


def with_entropy(q, k, v, batch):
    k, v = repeated(k, v)
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v) + jax.scipy.special.xlogy(weights, weights).mean()


def with_relative_bias(q, k, v, batch):
    bias = jnp.take(batch["weights"]["table"], jnp.clip(distance(), -3, 4) + 3, axis=0).transpose(2, 0, 1)
    return jax.nn.dot_product_attention(q, k, v, bias=bias[None])


BUFFER = np.tril(np.ones((1, 1, 40, 40), np.float32))
CAUSAL, TILED = "fused attention (causal)", "tiles and not fused"
ATTENTION = {
    "tril": (hide(lambda batch: causal()), CAUSAL),
    "jax": (lambda q, k, v, batch: jax.nn.dot_product_attention(q, k, v, is_causal=True), CAUSAL),
    "jax's window": (
        lambda q, k, v, batch: jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(4, 0)),
        "(causal, a window of 5)",
    ),
    "jax's lengths": (
        lambda q, k, v, batch: jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=batch["right"].sum(1)),
        "(padding)",
    ),
    "flax": (by_flax, "(causal, segments, padding)"),
    "equinox": (by_equinox, CAUSAL),
    "keys first": (keys_first, CAUSAL),
    "merged heads": (merged_heads, "(segments)"),
    "cross": (lambda q, k, v, batch: jax.nn.dot_product_attention(q, k[:, :24], v[:, :24]), "(no mask)"),
    "a later chunk": (
        lambda q, k, v, batch: jnp.tile(
            jax.nn.dot_product_attention(q[:, 16:], k, v, mask=causal()[16:]), (1, 2, 1, 1)
        ),
        CAUSAL,
    ),
    "narrow values": (
        lambda q, k, v, batch: jnp.tile(by_hand(lambda s, b: s)(q, k, v[..., :4], batch), (1, 1, 1, 2)),
        "(no mask)",
    ),
    "a buffer": (by_hand(lambda s, b: jnp.where(BUFFER[..., :LENGTH, :LENGTH] == 0, -jnp.inf, s)), CAUSAL),
    "triu added": (by_hand(lambda s, b: s + jnp.triu(jnp.full((LENGTH, LENGTH), -jnp.inf), 1), manual_softmax), CAUSAL),
    "hidden or": (by_hand(lambda s, b: jnp.where((distance() < 0) | ~same_segment(b), -1e9, s)), "(causal, segments)"),
    "both ways": (hide(lambda batch: abs(distance()) < 6), "(a window of 6)"),
    "learnt scale": (
        by_hand(lambda s, b: s * b["weights"]["table"][0, 0], lambda s: jnp.exp(jax.nn.log_softmax(s))),
        "(no mask)",
    ),
    "left padding": (hide(lambda batch: causal() & of_keys(batch["left"])), "(causal, padding)"),
    "added padding": (by_hand(lambda s, b: s + (1 - of_keys(b["right"].astype(int))) * -1e9), "(padding), or in tiles"),
    "added left padding": (by_hand(lambda s, b: s - 1e4 * ~(causal() & of_keys(b["left"]))), "padding), or in tiles"),
    "numbers as flags": (by_hand(lambda s, b: s + (1 - of_keys(b["segments"])) * -1e4), "(padding), or in tiles"),
    "soft cap": (by_hand(lambda s, b: jnp.where(causal(), 2 * jnp.tanh(s / 2), -1e30)), "(causal, a soft cap)"),
    "in a checkpoint": (in_a_checkpoint, CAUSAL),
    "in a scan": (in_a_scan, "(causal, segments)"),
    # These only look like it.
    "dropout": (with_dropout, TILED),
    "capped mask": (by_hand(lambda s, b: 2 * jnp.tanh(jnp.where(causal(), s, -1e30) / 2)), TILED),
    "relative bias": (with_relative_bias, TILED),
    "slopes": (by_hand(lambda s, b: s - 0.1 * abs(distance())), TILED),
    "weak mask": (hide(lambda batch: causal(), -3.0), TILED),
    "multiplied mask": (by_hand(lambda s, b: s * causal()), TILED),
    "masked afterwards": (by_hand(lambda s, b: s, lambda s: jax.nn.softmax(s) * causal()), TILED),
    "first row hidden": (hide(lambda batch: distance() > 0), TILED),
    "prefix": (hide(lambda batch: causal() | (jnp.arange(LENGTH) < 5)), TILED),
    "other ids": (hide(lambda b: (b["segments"][:, :, None] == b["segments"][:, None, ::-1])[:, None]), TILED),
    "relu": (by_hand(lambda s, b: s, jax.nn.relu), TILED),
    "over heads": (by_hand(lambda s, b: s, lambda s: jax.nn.softmax(s, 1)), TILED),
    "entropy": (with_entropy, TILED),
    "over queries": (by_hand(lambda s, b: s, lambda s: jax.nn.softmax(s, 2)), "left whole"),
    "sums along the keys": (
        by_hand(lambda s, b: s, lambda s: jnp.exp(s) / jnp.exp(s).sum(-1)[:, :, None]),
        "left whole",
    ),
}


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def flattened(x, model, batch):
    logits = x.reshape(-1, WIDTH) @ model["head"]
    return -jax.nn.log_softmax(logits)[jnp.arange(len(logits)), batch["tokens"].ravel()].mean()


def smoothed(x, model, batch):
    logits = 5 * jnp.tanh((x @ model["head"] + model["bias"]) / 5)
    labels = optax.smooth_labels(jax.nn.one_hot(batch["tokens"], VOCABULARY), 0.1)
    losses = optax.softmax_cross_entropy(logits, labels) + 0.01 * jax.nn.logsumexp(logits, -1) ** 2
    return (losses * batch["right"]).sum() / batch["right"].sum()


def shifted(x, model, batch):
    logits = x @ model["embedding"].T
    loss = cross_entropy(logits[:, :-1].reshape(-1, VOCABULARY), batch["tokens"][:, 1:].ravel()).mean()
    return loss + cross_entropy(logits[:, 2:], batch["tokens"][:, :-2]).mean(), {
        "accuracy": (logits.argmax(-1) == batch["tokens"]).mean(),
        "largest": logits.max(),
    }


def preference(x, model, batch):
    chosen = jnp.take_along_axis(jax.nn.log_softmax(x @ model["head"]), batch["tokens"][..., None], -1)
    by_row = chosen.sum((1, 2))
    return -jax.nn.log_sigmoid(0.1 * (by_row[0::2] - by_row[1::2])).mean()


def distilled(x, model, batch):
    own = jax.nn.log_softmax(x @ model["head"])
    teacher = jax.lax.stop_gradient(jnp.sin(x) @ model["embedding"].T)
    return optax.kl_divergence(own, jax.nn.softmax(teacher / 2)).mean()


def next_token(x, model, batch):
    """Tiles do not divide its positions, and its metrics read what its sum reads."""
    logits, labels = (x @ model["head"])[:, :-1].reshape(-1, VOCABULARY), batch["tokens"][:, 1:].ravel()
    losses = cross_entropy(logits, labels) * jnp.exp(model["bias"][0])
    metrics = {"accuracy": (logits.argmax(-1) == labels).mean(), "worst": losses.max()}
    return jnp.log(jnp.where(labels > 9, losses, 0).sum()), metrics


def reweighted(x, model, batch):
    losses = cross_entropy(x @ model["head"], batch["tokens"])
    return jnp.mean(losses**2 / jax.lax.stop_gradient(losses.mean()))


def two_heads(x, model, batch):
    return sum(cross_entropy(x @ head, batch["tokens"]) for head in (model["head"], model["embedding"].T)).mean()


NO_SINGLE_SUM = ("shifted", "preference", "reweighted", "spread")
LOSSES = {
    "next token": next_token,
    "reweighted": reweighted,
    "two heads": two_heads,
    "spread": lambda x, model, batch: cross_entropy(x @ model["head"], batch["tokens"]).std(),
    "optax": lambda x, model, batch: cross_entropy(x @ model["head"], batch["tokens"]).mean(),
    "flattened": flattened,
    "smoothed": smoothed,
    "shifted": shifted,
    "preference": preference,
    "distilled": distilled,
    "one sum": lambda x, m, b: (
        -jnp.sum(jax.nn.one_hot(b["tokens"], VOCABULARY) * jax.nn.log_softmax(x @ m["head"])) / 99
    ),
    "padded vocabulary": lambda x, m, b: cross_entropy(
        (x @ m["head"])[..., :130].at[..., 0].set(-9), b["tokens"]
    ).mean(),
    "binary": lambda x, m, b: optax.sigmoid_binary_cross_entropy(
        x @ m["head"], jax.nn.one_hot(b["tokens"], 136)
    ).mean(),
}
