"""Models as their authors write them, against a plain loop on one device."""

import pytest

import zerojax
from tests.common import make
from tests.passes.models import CASES
from tests.passes.plain_loop import BASE, ROWS, check


@pytest.mark.sampled
@pytest.mark.filterwarnings("error:most of the model runs on the whole batch")
@pytest.mark.parametrize(
    ("name", "config", "found"),
    [
        ("gpt", ["layers.remat=full"], "4 from h/0 to h/3; 0 of 4 scanned, remat full"),
        ("vit", [], "4 from Block_0 to Block_3; 4 of 4 scanned"),
        ("dit", ["layers.remat=dots", "layers.offload=true"], "4 from blocks/0 to blocks/3; 4 of 4 scanned"),
        ("encoder_decoder", [], "3 from encoder/0 to encoder/2, 4 from decoder/0 to decoder/3; 7 of 7 scanned"),
        ("resnet", ["layers.remat=full"], "2 from ResNetBlock_0 to ResNetBlock_1, ResNetBlock_2, ResNetBlock_3"),
        ("unet", ["zero.offload_params=true"], "3 from down/0 to down/2, 3 from up/0 to up/2"),
        ("scanned", ["zero.offload_params=true"], "4 from layers[0] to layers[3]; 4 of 4 scanned"),
        ("nnx_scanned", ["layers.remat=full"], "4 of 4 scanned"),
        ("equinox", [], "4 from blocks/0 to blocks/3; 4 of 4 scanned"),
        ("wrapped", [], "4 from layers/0 to layers/3; 4 of 4 scanned"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_layers_are_found_and_the_step_is_that_of_a_plain_loop(name, config, found):
    assert found in check(name, *config, devices=4).summary()


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "stages", "config", "counts"),
    [
        ("gpt", 2, [], "2+2"),
        ("vit", 3, ["zero.stage=1"], "1+2+1"),
        ("dit", 2, ["layers.offload=true"], "2+2"),
        ("nnx_scanned", 2, [], "2+2"),
        ("encoder_decoder", 2, ["pipeline.schedule=gpipe"], "5+2"),
        ("wrapped", 2, [], "2+2"),
    ],
)
def test_a_plain_loss_runs_in_stages(name, stages, config, counts):
    assert f"layers {counts}, " in check(name, f"pipeline.stages={stages}", *config, devices=2 * stages).summary()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("unet", r"down/0 makes a float32\[4, 8, 8, 8\] that skips ahead to up/2"),
        ("resnet", r"updates batch_stats/ResNetBlock_0/BatchNorm_0/mean.* such as LayerNorm or GroupNorm"),
    ],
)
def test_what_cannot_be_cut_into_stages_is_refused_by_name(name, reason, compilations):
    case = CASES[name]
    with pytest.raises(zerojax.ConfigError, match=reason):
        make(case.build, case.loss_fn, BASE, "pipeline.stages=2", devices=2).step(case.batch(0, ROWS))
    assert "jit(step)" not in compilations
