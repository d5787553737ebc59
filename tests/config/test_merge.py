import json
import time

import pytest

from zerojax import ConfigError, load_config


def write(tmp_path, text, name="config.yaml", encoding="utf-8"):
    (tmp_path / name).write_text(text, encoding=encoding)
    return tmp_path / name


def test_the_empty_config_has_the_documented_defaults():
    config = load_config({})
    assert (config.seed, config.zero.stage, config.zero.min_shard_size) == (0, 3, 16384)
    assert (config.optimizer.name, config.optimizer.lr, config.optimizer.betas) == ("muon", 3e-4, (0.9, 0.95))
    assert (config.optimizer.muon.momentum, config.optimizer.clip_norm, config.batch.size) == (
        0.95,
        1.0,
        None,
    )


def test_later_sources_win_key_by_key(tmp_path):
    file = write(tmp_path, "optimizer: {lr: 3e-4, weight_decay: 0.1, rules: [{match: a, lr_scale: 0}]}\nzero:\n")
    earlier = load_config({"seed": 7, "zero": {"stage": 1}})
    config = load_config(file, earlier, {"optimizer.eps": 1e-6}, "optimizer.rules=[{match: b, use: adamw}]", "seed=8")
    assert (config.seed, config.zero.stage) == (8, 1)
    assert (config.optimizer.lr, config.optimizer.weight_decay, config.optimizer.eps) == (3e-4, 0.1, 1e-6)
    assert [rule.match for rule in config.optimizer.rules] == ["b"]


def test_a_config_survives_being_loaded_again():
    config = load_config(
        {"optimizer": {"rules": [{"match": "*", "lr_scale": [0, 1], "matrix": {"in": 1, "out": [2]}}]}}
    )
    assert load_config(config) == config
    assert load_config(config.model_dump(mode="json")).model_dump() == config.model_dump()


def test_a_config_is_immutable():
    config = load_config({"optimizer": {"rules": [{"match": "*", "lr_scale": [0, 1]}]}})
    with pytest.raises(ValueError, match="frozen"):
        config.zero.stage = 1
    assert hash(config) == hash(load_config(config))  # so it holds no list


@pytest.mark.parametrize("name", ["007", "1e-3", "2026-01-01", "no", "a=b", "runs/#1"])
def test_a_setting_keeps_the_spelling_of_a_name(name):
    assert load_config(f"run.dir={name}").run.dir == name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_with_tabs_loads_in_any_common_encoding(tmp_path, encoding):
    file = write(tmp_path, '{\r\n\t"zero": {"min_shard_size": 5e3}\r\n}', "c.json", encoding)
    assert load_config(file).zero.min_shard_size == 5000


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"optimiser": {}}, "unknown key 'optimiser'; did you mean 'optimizer'"),
        ("zero.stag=1", "'zero.stag=1': unknown key 'zero.stag'; did you mean 'zero.stage'"),
        ("batch_size=1", "did you mean 'batch.size'"),
        ("model.num_layers=1", "did you mean 'model.layers'"),
        ("schedule.warmup=1", "did you mean 'schedule.warmup_s"),
        ("data.shuffle=1", "unknown key 'data.shuffle'; the keys of data are path, "),
        ("optimizer.dampening=1", "unknown key 'optimizer.dampening'; the keys of optimizer are"),
        ("lr=1", "did you mean 'optimizer.lr'"),
        ({"optimizer": {"rules": [{"match": "a", "lr_scal": 0}]}}, r"rules\[0\].lr_scal'.*rules.lr_scale"),
        (
            {"optimizer": {"rules": [{"match": "a", "lr_scale": [1, -1]}]}},
            r"rules\[0\].lr_scale\[1\]: should be greater",
        ),
        ({"optimizer": {"rules": [{"match": "a"}]}}, "changes nothing"),
        ("zero.stage=4", "zero.stage: should be less than or equal to 3"),
        ({"zero": {"stage": True}}, "zero.stage: should be a number"),
        ({"zero": 3}, "zero: should be a section"),
        ("optimizer.lr=nan", "optimizer.lr: should be a finite number"),
        ("optimizer.name=adam", "optimizer.name: should be 'muon', 'adamw'"),
        ("batch.microbatches=1.5", "should be a whole number"),
        ("model.heads=3", "width 128 does not divide into 3 heads"),
        ("seed=", "has no value"),
        ("missing.yaml", "config file missing.yaml does not exist"),
        ({"zero.stage": 1, "zero": {"stage": 2}}, "duplicate key"),
        (3, "a config is a dict"),
    ],
)
def test_a_bad_source_is_named_with_its_fix(source, message):
    with pytest.raises(ConfigError, match=message):
        load_config(source)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "c.yaml",
            "zero:\n  stage: 1\n  stage: 2\n",
            "c.yaml, line 3: duplicate key 'stage', first on line 2",
        ),
        ("c.json", '{"seed": 1,\n"seed": 1}', "c.json: duplicate key 'seed', which is on lines 1, 2"),
        ("c.yaml", "seed: 1\nzero: {stage: 1\n", "c.yaml, line 3: not valid YAML"),
        ("c.yaml", "optimizer:\n  rules:\n  - match: */mlp/*\n", "line 3.*in quotes"),
        ("c.yaml", "zero:\n\tstage: 1\n", "indent with spaces, not tabs on line 2"),
        ("c.yaml", "zero:\n  stage:\u00a01\n  min_shard_size: 0\n", "no-break space on line 2"),
        ("c.json", '```json\n{"seed": 1}\n```', "Markdown fence on line 1"),
        ("c.yaml", "- seed\n", "c.yaml: should hold keys and values"),
        ("c.yaml", "sede: 1\n", "c.yaml: unknown key 'sede'; did you mean 'seed'"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, text, message):
    with pytest.raises(ConfigError, match=message):
        load_config(write(tmp_path, text, name))


def test_a_file_that_is_not_text_is_named_with_its_line(tmp_path):
    with pytest.raises(ConfigError, match=r"config.yaml, line 2: not text"):
        load_config(write(tmp_path, "seed: 1\n# café\n", encoding="latin-1"))


@pytest.mark.parametrize("value", [True, False, None, {"enabled": False}])
@pytest.mark.parametrize("key", ["graph_harvesting", "amp", "zero_optimization.mics_shard_size"])
def test_a_removed_key_is_refused_before_any_other_complaint(tmp_path, key, value):
    section, _, inner = key.partition(".")
    layer = {"typo": 1, section: {inner: value} if inner else value}
    with pytest.raises(ConfigError, match=f"'{key}' was removed") as caught:
        load_config("missing.yaml", write(tmp_path, "seed: 1\nseed: 2\n"), layer, "zero.stage=9")
    assert len(str(caught.value).splitlines()) == 1


@pytest.mark.parametrize("setting", ["graph_harvesting=false", "graph_harvesting=", "graph_harvesting.enabled=1"])
def test_a_removed_key_is_refused_in_a_setting(setting):
    with pytest.raises(ConfigError, match="'graph_harvesting' was removed"):
        load_config(setting)


def test_a_file_as_people_save_it_gives_the_clean_files_config(tmp_path):
    clean = load_config(
        {"optimizer": {"name": "adamw", "lr": 1e-3}, "zero": {"stage": 2}, "model": {"lora": {"targets": ["up"]}}}
    )
    text = "# notes\r\noptimizer: {name: AdamW, lr: '1e-3'}  # more\r\n"
    text += "zero: {stage: '2'}\r\nmodel: {lora: {targets: Up}}\r\n"
    assert load_config(write(tmp_path, text, "mes réglages.yaml", "utf-16")) == clean
    assert load_config(clean, "model.lora=null").model.lora is None


BEYOND_LIMITS = {
    "size.yaml": "#" * 2**21,
    "depth.yaml": "a: " + "[" * 5000,
    "depth.json": '{"a": ' * 50000,
    "dots.yaml": "a" + ".a" * 400 + ": 1",
    "cycle.yaml": "a: &a {b: *a}",
    "aliases.yaml": "k0: &k0 [1, 1]\n" + "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 9}]\n" for n in range(20)),
    "merges.yaml": "k0: &k0 {a: 1}\n" + "".join(f"k{n + 1}: &k{n + 1} {{<<: *k{n}, a{n}: 1}}\n" for n in range(600)),
}


@pytest.mark.parametrize("name", BEYOND_LIMITS)
def test_a_config_beyond_the_limits_is_refused(tmp_path, name):
    with pytest.raises(ConfigError, match=f"{name}.* a config may"):
        load_config(write(tmp_path, BEYOND_LIMITS[name], name))


KEYS = {f"token{index}": index for index in range(6000)}
MANY_PROBLEMS = {
    "vocab.json": json.dumps(KEYS),
    "section.yaml": "optimizer:\n" + "".join(f"  {key}: 1\n" for key in KEYS),
    "dotted.yaml": "".join(f"zero.{key}: 1\n" for key in KEYS),
    "twice.yaml": "".join(f"{key}: 1\n" for key in KEYS) * 2,
    "twice.json": "{" + "".join(f"{key}: 1\n" for key in KEYS) * 2 + "}",
    "rules.json": json.dumps({"optimizer": {"rules": [{"match": key, "use": "adam"} for key in KEYS]}}),
    "deepspeed.json": json.dumps({"train_batch_size": 8} | KEYS),
    "block.json": json.dumps({"zero_optimization": KEYS}),
    "value.json": json.dumps({"seed": list(KEYS), "x" * 50_000: 1}),
}


@pytest.mark.parametrize("name", MANY_PROBLEMS)
def test_a_large_wrong_config_is_refused_quickly_and_briefly(tmp_path, name):
    file, start = write(tmp_path, MANY_PROBLEMS[name], name), time.thread_time()
    with pytest.raises(ConfigError, match=name) as caught:
        load_config(file)
    assert time.thread_time() - start < 2
    assert len(str(caught.value)) < 2200


def test_json_keeps_an_escaped_emoji(tmp_path):
    assert load_config(write(tmp_path, json.dumps({"sample": {"prompt": "😀"}}), "c.json")).sample.prompt == "😀"


def test_a_config_cannot_name_python_code(tmp_path):
    with pytest.raises(ConfigError, match="could not determine a constructor"):
        load_config(write(tmp_path, f"seed: !!python/object/apply:os.mkdir [{tmp_path}/made]"))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["1.10", "1e3", "1_000", "+5"])
def test_a_file_keeps_the_spelling_of_a_name_that_looks_like_a_number(tmp_path, name):
    (tmp_path / "c.yaml").write_text(f"run: {{dir: {name}}}\ndata: {{path: [{name}]}}\noptimizer: {{lr: {name}}}")
    config = load_config(tmp_path / "c.yaml")
    assert (config.run.dir, config.data.path, config.optimizer.lr) == (name, (name,), float(name))


def test_a_count_may_have_an_exponent():
    assert load_config("run.steps=3e9").run.steps == 3_000_000_000
