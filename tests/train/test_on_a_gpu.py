"""The engine and the trainer on a real GPU."""

import pytest

from tests.train.runs import logged, outcome

pytestmark = pytest.mark.gpu

RUN = ["model.width=128", "data.sequence_length=128", "data.path=text.jsonl", "checkpoint.every=4", "run.steps=8"]


@pytest.fixture(autouse=True)
def packed_text(tmp_path):
    lines = (f'{{"text": "{"line " * (number % 9)}{number}"}}\n' for number in range(2000))
    (tmp_path / "text.jsonl").write_text("".join(lines))


def test_a_deterministic_run_resumes_to_the_bit(train, tmp_path):
    for folder, steps in (("straight", 8), ("run", 4), ("run", 8)):
        status, output = train(*RUN, "compiler.deterministic=true", f"run.dir={folder}", f"run.steps={steps}")
        assert status == 0, output
    assert "resuming from step 4" in output
    assert outcome(tmp_path / "run") == outcome(tmp_path / "straight")


def test_float16_with_offload_follows_float32_through_its_saves(train, tmp_path):
    offload = ["zero.offload_optimizer=true", "zero.offload_params=true", "precision.loss_scale.initial=256"]
    for dtype, settings in (("float32", []), ("float16", offload)):
        status, output = train(*RUN, *settings, f"precision.compute={dtype}", f"run.dir={dtype}")
        assert status == 0, output
    wide, narrow = ([record["loss"] for record in logged(tmp_path / dtype)] for dtype in ("float32", "float16"))
    assert narrow == pytest.approx(wide, rel=0.02)
