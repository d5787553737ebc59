"""The ways in which a folder may store a model, and what an export keeps of it."""

import json
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from tests.common import assert_close
from tests.data.opening import json_lines
from tests.models.recording import write_recorded
from tests.models.test_families import load, stored, weights
from tests.models.test_pretrained import TENSORS, write
from zerojax import ConfigError, load_config
from zerojax.config.families import FAMILIES
from zerojax.data import Tokenizer
from zerojax.export import export
from zerojax.models import resolve, save_pretrained
from zerojax.models.weight_files import list_tensors
from zerojax.tasks import resolve_task

NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"


def read(folder):
    return {name: np.float32(x.read(())) for name, x in list_tensors(str(folder), FAMILIES["llama"]).items()}


def settings_in(file):
    return json.loads(file.read_text())


@pytest.mark.parametrize(
    ("name", "block", "parts"),
    [("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]), ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"])],
)
def test_stacked_experts_are_read_into_shards(tmp_path, name, block, parts):
    def stacked(tensors):
        for layer in (f"model.layers.{n}" for n in range(2)):
            experts = range(len(tensors[f"{layer}.{block}.gate.weight"]))
            gate, up, down = (
                [tensors.pop(f"{layer}.{block}.experts.{n}.{part}.weight") for n in experts] for part in parts
            )
            tensors[f"{layer}.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], 1)
            tensors[f"{layer}.mlp.experts.down_proj"] = np.stack(down)
        return {key.replace(block, "mlp"): tensor for key, tensor in tensors.items()}

    save_pretrained(load(write_recorded(tmp_path / "in", name, stacked), devices=8), tmp_path / "out")
    assert_close(stored(tmp_path / "out"), stored(write_recorded(tmp_path / "apart", name)), 0)


@pytest.mark.parametrize("indexed", ["a", "b"])
def test_the_index_says_which_copy_of_a_tensor_counts(tmp_path, indexed):
    (write(tmp_path) / "model.safetensors").unlink()
    values = {"a": np.ones(2, np.float32), "b": np.zeros(2, np.float32)}
    for file, value in values.items():
        safetensors.numpy.save_file({NORM: value, file: value}, tmp_path / file)
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "a", "b": "b"}}))
    with pytest.raises(ConfigError, match=f"two values for {NORM}"):
        read(tmp_path)
    index.write_text(json.dumps({"weight_map": {"a": "a", "b": "b", NORM: indexed}}))
    np.testing.assert_array_equal(read(tmp_path)[NORM], values[indexed])
    index.write_text(json.dumps({"weight_map": {"a": "../a"}}))
    with pytest.raises(ConfigError, match="outside its folder"):
        read(tmp_path)


def test_a_tied_matrix_may_be_stored_as_the_head_and_names_may_lack_their_prefix(tmp_path):
    usual = {name: tensor for name, tensor in TENSORS.items() if name != "lm_head.weight"}
    other = {name.replace(EMBEDDING, "lm_head.weight").removeprefix("model."): x for name, x in usual.items()}
    write(tmp_path / "in", other, tie_word_embeddings=True, transformers_weights="own.safetensors", architectures=["X"])
    (tmp_path / "in/model.safetensors").rename(tmp_path / "in/own.safetensors")
    save_pretrained(load(tmp_path / "in"), tmp_path / "out", dtype="bfloat16")
    assert_close(read(tmp_path / "out"), {name: np.float32(tensor) for name, tensor in usual.items()}, 0)
    assert settings_in(tmp_path / "out/config.json")["architectures"] == ["LlamaForCausalLM"]


def test_a_pickle_is_read_without_running_what_it_names(tmp_path):
    def write_pickle(contents):
        with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
            archive.writestr("m/data.pkl", contents)
            archive.writestr("m/data/0", np.arange(8, dtype=np.float32).tobytes())

    def view(offset):  # {"w": a view of shape (2, 3) with strides (1, 2)}
        storage = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nI8\ntQ"
        return b"(Vw\nctorch._utils\n_rebuild_tensor_v2\n(%bI%d\n(I2\nI3\nt(I1\nI2\nttRd." % (storage, offset)

    class MakesAFolder:
        def __reduce__(self):
            return (tmp_path / "made").mkdir, ()

    (write(tmp_path) / "model.safetensors").unlink()
    write_pickle(view(1))
    np.testing.assert_array_equal(read(tmp_path)["w"], [[1, 3, 5], [2, 4, 6]])
    for contents, message in [(view(3), "damaged"), (pickle.dumps(MakesAFolder()), "runs no code")]:
        write_pickle(contents)
        with pytest.raises(ConfigError, match=message):
            read(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("settings", "window", "kinds"),
    [
        ({"model_type": "qwen2", "sliding_window": 3, "max_window_layers": 1}, None, None),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 3}, None, None),
        (
            {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 2},
            4096,
            ("full", "full", "sliding"),
        ),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 3}, None, None),
        (
            {"use_sliding_window": True, "max_window_layers": 0, "partial_rotary_factor": 0.5, "auto_map": {"a": "b"}},
            None,
            None,
        ),
    ],
)
def test_a_window_applies_where_transformers_applies_it(tmp_path, settings, window, kinds):
    model = resolve({"model": {"pretrained": write(tmp_path, **settings)}}).model
    assert (model.sliding_window, model.layer_types) == (window, kinds)


def write_tokenizer(folder, *special):
    folder.mkdir(exist_ok=True)
    inner = Tokenizer().inner
    inner.add_special_tokens(list(special))
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    return folder


@pytest.mark.parametrize(
    ("special", "stops"), [(["<end>", "<turn>", "<new>"], [256, 257]), (["<new>", "<turn>", "<end>"], [258, 257])]
)
def test_stop_ids_and_sampling_settings_follow_their_tokens_into_another_tokenizer(tmp_path, special, stops):
    base = write_tokenizer(write(tmp_path / "in", eos_token_id=[256, 257], pad_token_id=256), "<end>", "<turn>")
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, 257], "top_k": 64}))
    grown = write_tokenizer(tmp_path / "grown", *special)
    save_pretrained(load(base), tmp_path / "saved", tokenizer=grown)
    resolve_task(load_config({"model": {"pretrained": base}, "data": {"tokenizer": grown}}))[1].write_assets(tmp_path)
    for out in (tmp_path, tmp_path / "saved"):
        config, generation = (settings_in(out / name) for name in ("config.json", "generation_config.json"))
        assert (config["eos_token_id"], config["pad_token_id"]) == (stops, stops[0])
        assert (generation["eos_token_id"], generation["top_k"]) == (stops, 64)


def test_a_new_template_serves_all_chats_and_its_turn_end_is_found_without_the_data(tmp_path):
    base = write_tokenizer(write(tmp_path / "in", vocab_size=258, eos_token_id=256, top_k=5), "<end>", "<turn>")
    listed = [{"name": name, "template": name} for name in ("default", "tool_use", "rag")]
    (base / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    (tmp_path / "own").write_text(own := "{% for m in messages %}{{ m.role }}: {{ m.content }}<turn>{% endfor %}")
    data = {"chat_template": tmp_path / "own", "path": tmp_path / "gone.jsonl"}
    resolve_task(load_config({"model": {"pretrained": base}, "data": data}))[1].write_assets(tmp_path)
    assert Tokenizer(tmp_path).templates == {"default": own, "rag": "rag"}
    assert settings_in(tmp_path / "generation_config.json") == {"eos_token_id": [256, 257], "top_k": 5}


def test_an_export_replaces_the_templates_of_an_earlier_one(tmp_path):
    base = write_tokenizer(write(tmp_path / "in"), "<end>")
    (base / "additional_chat_templates").mkdir()
    for name in ("rag", "tool_use"):
        (file := base / f"additional_chat_templates/{name}.jinja").write_text(name)
        save_pretrained(load(base), tmp_path / "out", overwrite=True)
        assert Tokenizer(tmp_path / "out").templates == {name: name}
        file.unlink()


def test_trained_parameters_outside_the_model_are_saved_beside_it(tmp_path):
    model = nnx.Dict(lm=load(write(tmp_path / "in")), value=nnx.Param(np.arange(3.0, dtype=np.float32)))
    save_pretrained(model, tmp_path / "out")
    others = safetensors.numpy.load_file(tmp_path / "out/zerojax/other_parameters.safetensors")
    assert_close(others, {"value": np.arange(3.0)}, 0)
    assert_close(weights(load(tmp_path / "out")), weights(model.lm), 0)


@pytest.mark.slow
def test_checkpoints_carry_the_sources_other_tensors_and_templates_through_a_resume(train, tmp_path):
    head = {"v_head.weight": np.arange(3, dtype=np.float32), "v_head.steps": np.array(7)}
    base = write_recorded(tmp_path / "in", "gpt2", lambda tensors: tensors | head)
    write_tokenizer(tmp_path / "t", "<end>").joinpath("additional_chat_templates").mkdir()
    (tmp_path / "t/additional_chat_templates/rag.jinja").write_text("rag")
    json_lines(tmp_path / "a.jsonl", *[{"text": "The ferry leaves at noon."}] * 20)
    settings = ["model.pretrained=in", "data.tokenizer=t", "data.path=a.jsonl", "sample.tokens=0", "eval.every=0"]
    for steps in (1, 2):
        status, output = train(*settings, "schedule.total_steps=2", f"run.steps={steps}", "run.dir=run")
        assert status == 0, output
        (base / "model.safetensors").unlink(missing_ok=True)
    assert export(tmp_path / "run/checkpoints", tmp_path / "out") == 2
    assert_close({name: stored(tmp_path / "out")[name] for name in head}, head, 0)
    assert Tokenizer(tmp_path / "out").templates == {"rag": "rag"}
