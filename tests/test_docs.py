import re

import pytest

from tests.common import ROOT
from zerojax import load_config
from zerojax.trees import leaf_paths

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = [(page.name, code) for page in PAGES for code in re.findall(r"(?s)```python\n(.*?)```", page.read_text())]


@pytest.mark.parametrize(("page", "code"), SAMPLES, ids=[page for page, _ in SAMPLES])
def test_a_code_sample_runs(tmp_path, monkeypatch, page, code):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)
    assert names.keys() & {"engine", "optimizer"}


def test_every_config_key_is_documented():
    keys = leaf_paths(_as_leaves(load_config().model_dump()))
    page = (ROOT / "docs/config.md").read_text()
    assert [key for key in keys if f"`{key.replace('/', '.')}`" not in page] == []


def _as_leaves(section):
    return {key: _as_leaves(value) for key, value in section.items()} if isinstance(section, dict) else 0
