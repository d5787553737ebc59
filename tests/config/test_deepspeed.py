import json
import math

import jax.numpy as jnp
import numpy as np
import pytest
import yaml

from tests.common import ONES, ROOT, assert_close, make, normal, with_gradients
from zerojax import ConfigError, load_config
from zerojax.optim.schedules import make_schedule
from zerojax.train.cli import main

RECORDED = ROOT / "tests/fixtures/deepspeed"
PROBLEM = json.loads((RECORDED / "problem.json").read_text())


def recorded_loss(w, batch, key):
    def layer(name, x):
        return x @ w[f"{name}/kernel"] + w[f"{name}/bias"]

    h = layer("embed", batch["x"])
    return jnp.mean((layer("lm_head", h + layer("down", jnp.tanh(layer("up", h)))) - batch["y"]) ** 2)


@pytest.mark.parametrize("name", sorted(path.stem for path in RECORDED.glob("*_stage?.json")))
def test_a_recorded_run_ends_at_deepspeeds_weights(name):
    run = json.loads((RECORDED / f"{name}.json").read_text())
    frozen = {"optimizer": {"rules": [{"match": path, "lr_scale": 0} for path in run.get("frozen", [])]}}
    weights = {path: np.float32(value) for path, value in PROBLEM["params"].items()}
    engine = make(weights, recorded_loss, run["config"], frozen, devices=2)
    steps = [
        engine.step({"x": np.float32(x), "y": np.float32(y)}) for x, y in zip(PROBLEM["x"], PROBLEM["y"], strict=True)
    ]
    assert_close(engine.params, run["params"], 2e-5)
    for key in {"loss", "grad_norm", "lr"} & run.keys():
        expected = np.reshape(run[key], (10, -1))[:, 0]
        np.testing.assert_allclose([step[key] for step in steps], expected, rtol=1e-4, atol=1e-9)


def ds(kind, **params):
    return {"optimizer": {"type": kind, "params": {"lr": 0.1, "weight_decay": 0.2} | params}, "gradient_clipping": 0}


def by_formula(kind, w, g, t, m, v):
    """One step of DeepSpeed's kernels, and of PyTorch's SGD."""
    if kind == "sgd":
        m = 0.7 * m + g + 0.2 * w
        return w - 0.1 * (g + 0.2 * w + 0.7 * m), m, v
    if kind == "lion":
        return w - 0.1 * (np.sign(0.9 * m + 0.1 * g) + 0.2 * w), 0.999 * m + 0.001 * g, v
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    step = m / (np.sqrt(v) + 1e-8) + 0.2 * w
    if kind == "lamb":
        step *= min(np.linalg.norm(w) / np.linalg.norm(step), 0.3) * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
    return w - 0.1 * step, m, v


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("sgd", {"momentum": 0.7, "nesterov": True}),
        ("lion", {}),
        ("lamb", {"max_coeff": 0.3}),
        ("adam", {"bias_correction": False}),
    ],
)
def test_the_other_optimizers_follow_their_formulas(kind, params):
    start, grads = normal(0, w=(5, 6)), normal(1, w=(5, 6))
    engine, state = (
        make(start, with_gradients(grads), ds(kind, **params), "zero.stage=3", devices=2),
        (start["w"], 0, 0),
    )
    for t, size in enumerate((1, -0.4, 2), start=1):
        engine.step(ONES * size)
        state = by_formula(kind, np.float64(state[0]), np.float64(grads["w"]) * size, t, *state[1:])
    assert_close(engine.params, {"w": state[0]})


@pytest.mark.parametrize("seed", range(9))
def test_a_scheduler_gives_the_formulas_rate_at_every_step(seed):
    random, kind = np.random.default_rng(seed), ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"][seed % 3]
    steps, shape = int(random.integers(1, 8)), str(random.choice(["log", "linear"]))
    w, total = max(2, steps), 8 + int(random.integers(6))
    params = {"warmup_num_steps": steps, "warmup_type": shape, "total_num_steps": total}
    params |= {"warmup_min_ratio": 0.2} if "Cos" in kind else {"warmup_min_lr": 0.0002}
    config = load_config(ds("Adam"), {"scheduler": {"type": kind, "params": params}})

    def expected(k):
        rise = (math.log(k + 1) / math.log(w) if shape == "log" else k / w) if 0 <= k < w else 0
        if "Cos" in kind:
            fall = (1 + math.cos(math.pi * min(1, (k - w + 1) / (total - w)))) / 2
            return 0 if k < 0 else 0.1 * (0.2 + 0.8 * rise if k < w else 1e-4 + (1 - 1e-4) * fall)
        peak, later = (0.1, 1) if kind == "WarmupLR" else (0.001, max(0, (total - k) / (total - w)))
        return 0.0002 + (peak - 0.0002) * (rise if k < w else later)

    rates = config.optimizer.lr * make_schedule(config.schedule, 300)(np.arange(18))
    np.testing.assert_allclose(rates, [expected(t - 1) for t in range(18)], rtol=1e-4, atol=1e-8)


def value(config, key):
    for name in key.split("."):
        config = getattr(config, name)
    return config


AUTO = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
    "bf16": {"enabled": "auto"},
    "train_batch_size": "auto",
}
NATIVE = {
    "optimizer": {"lr": 0.5},
    "schedule": {"warmup_steps": 7},
    "batch": {"size": 16},
    "precision.compute": "bfloat16",
}
FILLED = {"optimizer.lr": 0.5, "optimizer.betas": (0.9, 0.999), "schedule.warmup_steps": 7, "batch.size": 16}
PEAK = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.2}}}


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (
            [AUTO],
            {"optimizer.lr": 1e-3, "schedule.warmup_steps": 1000, "zero.stage": 0, "precision.compute": "float32"},
        ),
        ([NATIVE, AUTO], FILLED | {"precision.compute": "bfloat16"}),
        ([AUTO, NATIVE], FILLED),
        ([NATIVE, {"bfloat16": {"enabled": False}}], {"precision.compute": "float32"}),
        ([NATIVE, {"fp16": {"enabled": False}}], {"precision.compute": "bfloat16"}),
        ([{"zero_optimization": True}], {"zero.stage": 1, "optimizer.name": "muon", "optimizer.lr": 3e-4}),
        ([ds("adam"), PEAK], {"optimizer.lr": 0.2}),
        ([ds("adam"), PEAK, "optimizer.lr=3"], {"optimizer.lr": 3}),
        ([ds("adam"), PEAK, "optimizer.params.lr=3"], {"optimizer.lr": 3}),
        ([ds("AdamW", adam_w_mode=False)], {"optimizer.coupled_decay": False}),
        ([{"optimizer": {"type": "MUON"}}], {"optimizer.lr": 3e-4, "optimizer.muon.lr": 0.02, "optimizer.eps": 1e-10}),
        ([ds("Muon", adam_lr=0.025), PEAK], {"optimizer.lr": 0.05, "optimizer.muon.lr": 0.2}),
        ([ds("Muon"), "optimizer.lr=3"], {"optimizer.lr": 3, "optimizer.muon.lr": None}),
        ([{"torch_autocast": {"enabled": True, "dtype": "torch.bfloat16"}}], {"precision.compute": "bfloat16"}),
        ([{"data_types": {"grad_accum_dtype": "bf16"}}], {"precision.accumulate": "bfloat16"}),
        (
            [{"fp16": {"enabled": True, "loss_scale": 128, "initial_scale_power": 3, "auto_cast": True}}],
            {"precision.loss_scale.initial": 128, "precision.loss_scale.dynamic": False, "precision.cast_inputs": True},
        ),
        (
            [{"zero_optimization": {"stage": 3, "cpu_offload": True, "offload_param": {"device": "cpu"}}}],
            {"zero.offload_optimizer": True, "zero.offload_params": True},
        ),
        (
            [{"zero_optimization": {"stage": 3, "param_persistence_threshold": 1e5, "zero_hpz_partition_size": 4}}],
            {"zero.min_shard_size": 100000, "mesh.shards": 4},
        ),
    ],
)
def test_a_value_comes_from_the_last_source_that_writes_it_and_else_from_the_defaults(sources, expected):
    config = load_config(*sources)
    assert {key: value(config, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("size", "each", "steps", "earlier", "expected"),
    [
        (24, 2, None, "batch.microbatches=7", (24, 3)),
        (None, 2, 5, "batch.size=16", (40, 5)),
        (None, 3, None, None, (12, 1)),
        (None, 2, "auto", "batch.size=16", (16, 2)),
        (8, None, None, None, (8, 1)),
        (24, 2, 2, None, "batch.size 24 is not batch.rows_per_device 2 x 2 microbatches x 4 data shards = 16"),
    ],
)
def test_two_batch_keys_give_the_third_once_the_mesh_is_known(size, each, steps, earlier, expected):
    keys = {"train_batch_size": size, "train_micro_batch_size_per_gpu": each, "gradient_accumulation_steps": steps}
    config, weights = load_config(earlier, keys, "mesh.shards=2"), normal(0, w=3)
    if isinstance(expected, str):
        with pytest.raises(ConfigError, match=expected):
            make(weights, with_gradients(weights), config, devices=4)
    else:
        engine = make(weights, with_gradients(weights), config, devices=4)
        assert (engine.config.batch.size, engine.config.batch.microbatches, engine.mesh.shape["replica"]) == (
            *expected,
            2,
        )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "offload_param.device: .* 'nvme'"),
        ({"zero_optimization": {"zenflow": {"topk_ratio": 0.1}}}, "zenflow: zerojax does not have"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights"),
        ({"hybrid_engine": {"enabled": True}}, "hybrid_engine"),
        (ds("OneBitAdam", freeze_step=4), "optimizer.type: zerojax does not have 'OneBitAdam'"),
        (ds("Adam", amsgrad=True), "amsgrad"),
        (ds("Adam", beta=0.9), "did you mean 'optimizer.params.betas'"),
        (ds("Adam", lr="fast"), "optimizer.params.lr: should be a number"),
        ({"scheduler": {"type": "OneCycle"}}, "'OneCycle'"),
        ({"zero_optimization": {"stag": 1}}, "did you mean 'zero_optimization.stage'"),
        ({"zero_optimization": {"stage": 4}}, r"\(zero_optimization.stage\): zero.stage: should be less"),
        ({"fp16": True}, "fp16 should be a block"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "switch one of them off"),
        ({"train_batch_size": 8, "gradient_cliping": 2}, "did you mean 'gradient_clipping'"),
        ({"train_batch_size": 8, "ema": {"decay": 0.9}}, "'ema' is not DeepSpeed's"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(source, message):
    with pytest.raises(ConfigError, match=message):
        load_config(source)


HJSON = """// a comment
{ "zero_optimization": {"stage": 2, "overlap_comm": true, "reduce_bucket_size": 5e8, "zero_quantized_weights": false,},
  /* another */ "hybrid_engine": {"enabled": false}, "gradient_checkpointing": 2, # and a third
  train_micro_batch_size_per_gpu: 2
  "optimizer": {"type": "Adam", "params": {"lr": "1e-2"}},
}"""


def test_the_command_takes_a_file_with_comments_lists_idle_keys_once_and_prints_a_config_that_loads(tmp_path, capsys):
    (file := tmp_path / "ds.json").write_text(HJSON)
    assert main(["configs/tiny.yaml", str(file), "--print-config"]) == 0
    printed, said = capsys.readouterr()
    assert (said.count("overlap_comm"), said.count("no effect"), "'gradient_checkpointing' is ignored" in said) == (
        1,
        1,
        True,
    )
    config = load_config(yaml.safe_load(printed))
    assert (config.zero.stage, config.optimizer.lr, config.optimizer.weight_decay) == (2, 0.01, 0.01)
    assert "microbatches" not in config.batch.model_fields_set
    file.write_text(HJSON.replace('"stage": 2,', '"stage": 2,\n"stage": 1,'))
    with pytest.raises(ConfigError, match="duplicate key 'stage', which is on lines 2, 3"):
        load_config(file)


@pytest.mark.slow
def test_the_trainer_runs_and_resumes_on_a_deepspeed_config(train, tmp_path):
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    keys = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "zero_optimization": zero}
    (tmp_path / "ds.json").write_text(json.dumps(ds("Adam") | keys | {"fp16": {"enabled": True}}))
    status, output = train("ds.json", "run.steps=2")
    assert (status, "2 steps of 8 rows" in output, "float16" in output) == (0, True, True), output
    assert "already finished" in train("ds.json", "run.steps=2")[1]


def test_deepspeeds_pipeline_block_says_how_to_get_a_pipeline():
    with pytest.warns(UserWarning, match="add 'pipeline.stages=2'"):
        assert load_config({"train_batch_size": 8, "pipeline": {"stages": 2}}).pipeline.stages == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "params", "decay"),
    [
        ("Adam", {"torch_adam": True}, 0.01),
        ("AdamW", {"torch_adam": True, "adam_w_mode": False}, 0.01),
        ("Adam", {"torch_adam": True, "adam_w_mode": False}, 0),
        ("AdamW", {"torch_adam": True, "weight_decay": 0}, 0),
        ("AdamW", {"torch_adam": False}, 0),
    ],
)
def test_torch_adam_brings_pytorchs_default_decay(kind, params, decay):
    assert load_config({"optimizer": {"type": kind, "params": params}}).optimizer.weight_decay == decay


@pytest.mark.parametrize("optimizer", [{"params": {"lr": 0.1}}, {"type": "auto", "params": {"lr": "auto"}}])
def test_an_optimizers_params_need_its_type_from_some_source(optimizer):
    with pytest.raises(ConfigError, match=r"optimizer.params.lr: is for no optimizer; add optimizer.type"):
        load_config({"optimizer": optimizer})
    assert load_config({"optimizer": optimizer}, "optimizer.name=lion").optimizer.name == "lion"


@pytest.mark.parametrize(("size", "expected"), [(4, 4), (0, 1)])
def test_tensor_and_sequence_parallelism_become_mesh_axes(size, expected):
    mesh = load_config({"tensor_parallel": {"autotp_size": size}, "sequence_parallel_size": 2}).mesh
    assert (mesh.tensor, mesh.context) == (expected, 2)


def test_expert_parallelism_becomes_a_mesh_axis_unless_it_is_switched_off():
    assert load_config({"expert_parallel": {"enabled": True, "autoep_size": 4}}).mesh.expert == 4
    with pytest.warns(UserWarning, match="no effect under XLA: expert_parallel"):
        assert load_config({"expert_parallel": {"enabled": False, "autoep_size": 4}}).mesh.expert == 1
