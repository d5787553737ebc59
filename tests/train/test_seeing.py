"""What a run shows and leaves: held-out loss, a sample, events, a picture, a profile and an export."""

import itertools
import json
import struct

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from tensorboardX.proto.event_pb2 import Event

from tests.data.opening import json_lines
from tests.data.tokenizers_for_tests import TEXT, make_tokenizer
from tests.train.runs import logged
from zerojax import load_config
from zerojax.engine.initialize import prepare
from zerojax.export.__main__ import main as export
from zerojax.models import Llama, flops, language_model_loss, load_pretrained
from zerojax.runtime.machines import peak_flops


def scalars(folder):
    found = {}
    for file in sorted(folder.iterdir()):
        data = file.read_bytes()
        while data:
            (size,) = struct.unpack("<Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            found |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    return found


@pytest.mark.slow
def test_a_run_on_chats_reports_resumes_and_exports(train, tmp_path, monkeypatch, capsys, compilations):
    tokenizer, words = make_tokenizer(tmp_path / "t"), TEXT.split()
    chats = [[{"role": "user", "content": a}, {"role": "assistant", "content": a.upper()}] for a in words[:200]]
    json_lines(tmp_path / "train.jsonl", *({"messages": chat} for chat in chats))
    json_lines(tmp_path / "held.jsonl", *({"prompt": a, "completion": b} for a, b in itertools.pairwise(words[:38])))
    monkeypatch.setattr("zerojax.runtime.machines._PEAKS", {"cpu": 1e-3})
    settings = ["data.path=train.jsonl", "eval.path=held.jsonl", "data.tokenizer=t", "data.sequence_length=56"]
    settings += [
        "eval.every=2",
        "batch.size=4",
        "report.tensorboard=true",
        "run.export=out",
        "checkpoint.dir=elsewhere",
    ]
    status, output = train(
        *settings, "run.steps=3", "report.profile_steps=[2, 3]", "sample.tokens=5", "sample.prompt=hi"
    )
    assert status == 0, output
    assert (compilations.count("jit(step)"), compilations.count("jit(evaluate)")) == (1, 1)
    run = tmp_path / "run"
    assert (run / "sample.txt").read_text().startswith("<s>user\nhi</s>\n<s>assistant\n")
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert list(run.glob("profile/**/*.xplane.pb"))
    assert all(record["mfu"] > 0 for record in logged(run))

    assert train(*settings, "run.steps=4")[0] == 0
    held_out = [json.loads(line) for line in (run / "eval.jsonl").read_text().splitlines()]
    assert [record["step"] for record in held_out] == [0, 2, 3, 4]
    events = scalars(run / "tensorboard")
    assert events["eval/loss", 4] == pytest.approx(held_out[-1]["loss"])
    assert [events["train/loss", step] for step in (1, 2, 3, 4)] == pytest.approx([r["loss"] for r in logged(run)])

    # Each example alone, through the exported model, gives the loss of the packed rows.
    pairs = [(tokenizer.encode(a).ids, [*tokenizer.encode(b).ids, 1]) for a, b in itertools.pairwise(words[:38])]
    tokens = np.array([np.pad(a + b, (0, 33 - len(a + b))) for a, b in pairs])
    counted = np.array([np.pad([False] * len(a) + [True] * len(b), (0, 33 - len(a + b))) for a, b in pairs])[:, 1:]
    logits = jax.jit(lambda model: model(tokens[:, :-1]))(load_pretrained("out"))
    losses = np.asarray(optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]))[counted]
    assert held_out[-1] == {"step": 4, "count": len(losses), "loss": pytest.approx(losses.mean(), rel=1e-5)}

    monkeypatch.chdir(tmp_path / "t")
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/notes.txt").touch()
    for arguments, message in [
        (["../run", "../taken"], "is not empty"),
        (["../taken", "../new"], "is not a run"),
        (["../run", "../new", "--step=9"], "no checkpoint of step 9"),
    ]:
        assert (export(arguments), message in capsys.readouterr().err) == (1, True)
    assert export(["../run", "../taken", "--overwrite", "--step=3", "--dtype=bfloat16"]) == 0
    assert {"notes.txt", "tokenizer.json", "model.safetensors"} < {p.name for p in (tmp_path / "taken").iterdir()}


def test_the_flops_are_those_of_the_textbook_count():
    def per_token(*rules):
        config = load_config({"model": {"layers": 4, "width": 8, "heads": 2}, "optimizer": {"rules": rules}})
        program, _ = prepare(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config)
        return flops.flops_per_token(
            config.model, {path: param.update for path, param in program.spec.params.items()}, 99
        )

    layer, head, attention = (4 + 9) * 8 * 8, 8 * 256, 2 * 8 * 50
    assert per_token() == 6 * (4 * (layer + attention) + head)
    last_alone = (
        {"match": "*", "except": "layers/*", "lr_scale": 0},
        {"match": "layers/*", "layers": ":3", "lr_scale": 0},
    )
    assert per_token(*last_alone) == 2 * 3 * (layer + attention) + 6 * (layer + attention) + 4 * head
    assert (peak_flops("TPU v5 lite"), peak_flops("NVIDIA H100 80GB HBM3")) == (197e12, 989e12)
