import threading

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from tests.checkpoint.test_round_trip import logical
from tests.common import ONES, Net, assert_close, assert_same_bits, make, net_batch, net_loss, normal, with_gradients
from tests.pipeline.test_llama import batch_of, layout, model_of
from zerojax import load_config
from zerojax.checkpoint import snapshot, writer
from zerojax.engine.initialize import prepare
from zerojax.models import Llama, language_model_loss
from zerojax.offload import update as offload

OPTIMIZER, PARAMS = "zero.offload_optimizer=true", "zero.offload_params=true"
SHAPES = {"embed": (11, 7), "stack": (5, 6, 9), "w": (7, 5), "bias": (5,), "one": (), "still": (4, 4), "none": (0, 3)}
RULES = [
    {"match": "stack", "lr_scale": [0, 1, 0, 0.5, 2], "matrix": {"in": 1, "out": 2}},
    {"match": "still", "lr_scale": 0},
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(offload, "_PIECE_ELEMENTS", 40)


def on_host(tree):
    return [leaf.sharding.memory_kind == "pinned_host" for leaf in jax.tree.leaves(tree) if leaf.size > 1]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "devices", "settings"),
    [
        ("muon", 3, [OPTIMIZER, PARAMS]),
        ("adamw", 4, [OPTIMIZER, "zero.stage=1", "precision.compute=bfloat16"]),
        ("lamb", 2, [OPTIMIZER, "zero.stage=2", "batch.microbatches=2"]),
        ("lion", 1, [PARAMS, "zero.stage=0"]),
    ],
)
def test_results_are_unchanged_and_checkpoints_move_both_ways(tmp_path, compilations, name, devices, settings):
    rules = [*RULES, {"match": "w", "use": name}]
    config = {"optimizer": {"name": name, "lr": 0.1, "weight_decay": 0.1, "rules": rules}, "schedule.warmup_steps": 1}
    weights, loss_fn = normal(0, **SHAPES), with_gradients(normal(1, **SHAPES))
    resident = make(weights, loss_fn, config, [key for key in settings if "offload" not in key], devices=devices)
    streamed = make(weights, loss_fn, config, settings, devices=devices)
    held = streamed.params
    for size in (1, -2, np.nan, 0.5):
        assert resident.step(ONES * size)["skipped"] == streamed.step(ONES * size)["skipped"]
    assert_close(held, weights, 0)
    assert_close(streamed.model, resident.params)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(np.float32(a), np.float32(b), atol=1e-5),
        *map(logical, (streamed, resident)),
    )
    assert streamed.evaluate(ONES)["loss"] == pytest.approx(float(resident.evaluate(ONES)["loss"]), rel=1e-4)

    for source, target in ((streamed, resident), (resident, streamed)):
        source.step(ONES)
        source.save(tmp_path)
        source.wait()
        target.load(tmp_path)
        assert_same_bits(logical(target), logical(source))
    streamed.step(ONES)
    assert compilations.count("jit(step)") == 2
    moments = [leaf for leaf in jax.tree.leaves(streamed.state.optimizer) if leaf.dtype == np.float32]
    assert set(on_host(moments)) == {OPTIMIZER in settings}
    assert set(on_host(streamed.state.params)) == {PARAMS in settings or name == "adamw"}


@pytest.mark.parametrize("where", ["anywhere", pytest.param("on a GPU", marks=pytest.mark.gpu)])
def test_a_save_keeps_no_view_of_the_offloaded_buffers_that_the_next_step_donates(tmp_path, monkeypatch, where):
    """While such a view lives, a CPU donates a copy instead, and a GPU raises."""
    may_write, write, take, pieces = threading.Event(), writer.Save._write, snapshot.snapshot, []

    def snapshot_and_note(*arguments, **options):
        manifest, items = take(*arguments, **options)
        pieces.extend(piece for item in items.values() for array in item.values() for piece in array.values.values())
        return manifest, items

    monkeypatch.setattr(snapshot, "snapshot", snapshot_and_note)
    monkeypatch.setattr(writer.Save, "_write", lambda *arguments: may_write.wait(60) and write(*arguments))
    engine = make(normal(0, w=(8, 6)), with_gradients(normal(1, w=(8, 6))), OPTIMIZER, PARAMS, "optimizer.name=adamw")
    engine.step(ONES)
    saved = logical(engine)
    buffers = {leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(engine.state) if leaf.shape == (8, 6)}
    engine.save(tmp_path)
    try:
        assert len(buffers) == 3
        assert not buffers & {piece.ctypes.data for piece in pieces}
        jax.block_until_ready(engine.step(ONES))
    finally:
        may_write.set()
    engine.load(tmp_path)
    assert_same_bits(logical(engine), saved)


@pytest.mark.slow
def test_a_builder_makes_the_same_weights_in_host_memory_and_a_users_transformation_works(monkeypatch):
    monkeypatch.setattr("zerojax.sharding.stored._SMALL", 60)
    engines = [
        make(lambda: Net(nnx.Rngs(0)), net_loss, c, devices=3, optimizer=optax.adam(0.1))
        for c in ([], [OPTIMIZER, PARAMS])
    ]
    assert all(on_host((engines[1].state.params, engines[1].state.optimizer)))
    assert "on the host" in engines[1].summary()
    for engine in engines:
        engine.step(net_batch(0))
    assert_close(engines[1].params, engines[0].params)


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
def test_the_llama_trains_alike(stages):
    config = [layout(stages, 2), "optimizer.name=sgd", "optimizer.momentum=0.5", "optimizer.lr=1"]
    engines = [make(model_of(3, True), language_model_loss, config, c, devices=2) for c in ([], [OPTIMIZER, PARAMS])]
    for engine in engines * 2:
        engine.step(batch_of(4, 8))
    assert_close(engines[1].params, engines[0].params)


@pytest.mark.tpu_compiler
@pytest.mark.slow
def test_on_tpus_the_peak_falls_by_what_is_offloaded(tpus, monkeypatch):
    monkeypatch.undo()

    def figures(*settings):
        model = {"layers": 32, "width": 1024, "heads": 8, "remat": "full"}
        config = load_config({"model": model}, "optimizer.name=adamw", "precision.compute=float32", *settings)
        program, _ = prepare(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config, devices=tpus[:1])
        tokens = jax.ShapeDtypeStruct((1, 128), np.int32)
        with jax.set_mesh(program.spec.mesh):
            m = (
                program.jit_step()
                .lower(program.abstract_state, {"tokens": tokens, "targets": tokens})
                .compile()
                .memory_analysis()
            )
        return m.argument_size_in_bytes + m.temp_size_in_bytes, m.host_argument_size_in_bytes

    (before, _), (after, offloaded) = figures(), figures(OPTIMIZER, PARAMS)
    assert before - after > 0.9 * offloaded > 4e9
