import json

import chex
import pytest

from tests.common import ROOT, finish, start_python

PROGRAM = ROOT / "tests/fixtures/released_program.py"


@pytest.mark.slow
def test_a_program_for_the_released_api_gives_the_figures_that_the_release_gave(tmp_path):
    status, output = finish(start_python(PROGRAM, "figures.json", cwd=tmp_path, devices=4))
    assert status == 0, output
    ours, released = (
        json.loads(file.read_text()) for file in (tmp_path / "figures.json", PROGRAM.with_suffix(".json"))
    )
    chex.assert_trees_all_close(ours, released, rtol=1e-4)
