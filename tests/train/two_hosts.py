"""The engine's API from one of two processes of two devices each: `python -m tests.train.two_hosts PORT RANK`."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import zerojax
from tests.common import SGD, assert_close, assert_same_bits, normal
from tests.pipeline.test_llama import gradient, layout
from tests.pipeline.test_protocol import FILTERS, filters, plain_filters, signals
from zerojax.checkpoint import directory, orbax_io, probe
from zerojax.models import Llama, language_model_loss, save_pretrained
from zerojax.params.trees import by_path
from zerojax.runtime.hosts import Hosts
from zerojax.train.compilation_cache import drop_unless_shared

address, rank = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address)
traces = []

# The compilation cache stays on only in a folder that both processes see.
for folder, stays_on in (("compiled", True), (f"compiled-{rank}", False)):
    jax.config.update("jax_compilation_cache_dir", folder)
    drop_unless_shared(Hosts.of(seconds=60))
    assert jax.config.jax_enable_compilation_cache == stays_on
assert rank or not list(Path("compiled").iterdir())


def loss_fn(model, batch, key):
    traces.append(key)
    errors = jnp.sum(jnp.tanh(batch["x"] @ model["w"] + model["bias"]) ** 2, axis=1)
    return zerojax.Loss(total=jnp.sum(errors * batch["mask"]), count=batch["mask"].sum())


def engine(seed, devices=None):
    config = {"zero": {"min_shard_size": 0}, "optimizer": {"lr": 0.02}, "checkpoint": {"timeout_seconds": 5}}
    config |= {"memory": {"limit_gib": 1 + rank}}  # the hosts agree on the lower one
    return zerojax.initialize(normal(seed, w=(9, 13), bias=13), loss_fn, config, devices=devices)


x = normal(2, x=(48, 9))["x"]
batches = [{"x": x[start : start + 16], "mask": np.arange(start, start + 16) < 37} for start in (0, 16, 32)]
alone, together, other = engine(0, jax.local_devices()[:1]), engine(0), engine(1)
own = [jax.tree.map(lambda leaf: leaf[together.local_rows(16)], batch) for batch in batches]

# 37 examples in batches of 16 are each counted once, with one compilation.
results = [together.evaluate(batch) for batch in own]
assert ([int(result["count"]) for result in results], len(traces)) == ([16, 16, 5], 1)
whole = alone.evaluate({"x": x[:37], "mask": np.ones(37)})["loss"]
assert sum(float(result["loss"]) * float(result["count"]) for result in results) / 37 == pytest.approx(float(whole))

assert float(together.step(own[0])["loss"]) == pytest.approx(float(alone.step(batches[0])["loss"]))
assert_close(together.params, alone.params)
assert " of 1 GiB as compiled" in together.summary()

# A folder is refused if one host does not see what the other writes there.
probe.check_writable_and_shared("shared", Hosts.of(), 60)
with pytest.MonkeyPatch.context() as patch, pytest.raises(zerojax.CheckpointError, match="do not share that folder"):
    patch.setattr(probe, "_VISIBLE_SECONDS", 0)
    patch.setattr(directory, "list_names", (lambda _: set()) if rank else directory.list_names)
    probe.check_writable_and_shared("shared", Hosts.of(), 60)

# Each host reads its own columns of the padded weight, and no more.
together.save("shared")
read, regions = orbax_io.read, {}
orbax_io.read = lambda folder, wanted: regions.update(wanted) or read(folder, wanted)
other.load("shared")
assert sorted(columns for _, columns in regions["w"]) == [[(0, 4), (4, 8)], [(8, 12), (12, 13)]][rank]
assert_same_bits(dict(other.params), dict(together.params))
alone.load("shared")
assert_same_bits(dict(alone.params), dict(together.params))

# The hosts verify together what was saved whole, and agree on whose checkpoints those are.
if rank == 0:
    alone.save("whole")
    alone.wait()
other.load("whole")
assert_same_bits(dict(other.params), dict(together.params))
fresh = engine(2)
with pytest.raises(zerojax.CheckpointError, match="another run"):
    fresh.save("whole")
for batch in own[:2]:
    fresh.step(batch)
    fresh.save("one", keep=1)
fresh.wait()
assert zerojax.checkpoint_steps("one") == [2]
assert len({str(x) for x in Hosts.of().exchange("compare", fresh._saves._lineage, 60).values()}) == 1

# A fault on one host is an error on both, and changes neither.
together.step(own[1])
before = dict(together.params)
orbax_io.read = lambda *arguments: 1 / 0 if rank else read(*arguments)
with pytest.raises(zerojax.CheckpointError, match="division by zero"):
    together.load("shared")
assert_same_bits(dict(together.params), before)
write = orbax_io.write
orbax_io.write = lambda *arguments: 1 / 0 if rank else write(*arguments)
together.save("shared", keep=1)
with pytest.raises(zerojax.CheckpointError, match="division by zero"):
    together.wait()
orbax_io.write = write

# A pipeline with a stage on each host: hosts bring their own rows, or all of a batch too small to share.
for rows, size in ((4, None), (2, 2)):
    config = [SGD, layout(2, chunks=3), {"batch": {"size": size}}, "zero.min_shard_size=0"]
    piped = zerojax.initialize(filters(3), FILTERS, config)
    grads = jax.jit(jax.grad(plain_filters, has_aux=True))(filters(3), signals(rows))[0]
    _, ours = gradient(piped, {name: leaf[piped.local_rows(rows)] for name, leaf in signals(rows).items()})
    assert_close(ours, by_path(grads))


# Groups, shared inputs, metrics by row and the average are those of one device.
def compare(model, batch, key):
    scores = (batch["x"] @ (model["w"] - batch["other"]["w"])).sum(1) * jax.random.uniform(batch["key"])
    return jnp.mean(jnp.tanh(batch["beta"] * (scores[0::2] - scores[1::2]))), {"scores": zerojax.PerRow(scores)}


results = []
for teacher, devices, rows in ((other, None, together.local_rows(16)), (alone, jax.local_devices()[:1], np.arange(16))):
    config = [SGD, "zero.min_shard_size=0", "batch.microbatches=2", "batch.group=2", "ema.decay=0.5"]
    student = zerojax.initialize(normal(3, w=(9, 13)), compare, config, devices=devices)
    student.set_params(normal(4, w=(9, 13)))
    shared = {"other": zerojax.Shared(teacher.model), "beta": 0.1, "key": jax.random.key(1)}
    results.append({"scores": student.step({"x": x[rows], **shared})["scores"], **student.ema_params})
assert_close(*results)

llama = zerojax.load_config("model.layers=1", "model.width=8", "model.heads=2", "zero.min_shard_size=0")
tuned = zerojax.initialize(lambda: Llama(llama.model, nnx.Rngs(0)), language_model_loss, [llama, SGD])
save_pretrained(tuned, "exported")
exported = safetensors.numpy.load_file("exported/model.safetensors")["model.embed_tokens.weight"]
assert_same_bits(exported, tuned.params["embed/embedding"])

# One process saves alone and gets an error. Later both can save.
if rank == 0:
    assert [path.name for path in Path("shared").iterdir()] == ["1"]
    with pytest.raises(zerojax.CheckpointError, match="waited up to 5 s for the other processes to save step 2"):
        together.save("shared")
together.step(own[2])
together.save("shared")
together.wait()
assert zerojax.checkpoint_steps("shared") == [1, 3]
print("all checked")
