import re
import runpy

import pytest

from tests.common import ROOT, finish, start_python

PAGES = [
    *(ROOT / name for name in ("README.md", "CHANGELOG.md", "benchmarks/README.md")),
    *sorted(ROOT.glob("docs/*.md")),
]
TUTORIAL = "getting-started.md"
CONVOLUTIONAL = ["image_classifier.py", "linen_resnet.py", "torch_vit.py"]


def samples(page):
    """The code of each, and the `output` blocks after it. The tutorial's steps build on each other, so it is one."""
    found = []
    for kind, text in re.findall(r"(?s)```(python|output)\n(.*?)```", page.read_text("utf-8")):
        if kind == "output":
            found[-1][1].append(text)
        else:
            found.append((text, []))
    return [("\n".join(code for code, _ in found), [])] if page.name == TUTORIAL else found


SAMPLES = [pytest.param(*sample, id=page.name) for page in PAGES for sample in samples(page)]


@pytest.mark.slow
@pytest.mark.parametrize(("code", "outputs"), SAMPLES)
def test_a_code_sample_runs_and_prints_what_the_page_shows(tmp_path, monkeypatch, capsys, code, outputs):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)
    assert names.keys() & {"engine", "optimizer", "result"}
    printed = capsys.readouterr().out
    for output in outputs:
        assert output in printed


def test_the_config_page_is_what_the_schema_gives():
    assert runpy.run_path(ROOT / "docs/generate_config.py")["page"]() == (ROOT / "docs/config.md").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / target if target else page).read_text("utf-8")
        headings = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert anchor in ("", *headings), target


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({path.name for path in ROOT.glob("examples/*.py")} - {*CONVOLUTIONAL}))
def test_an_example_learns(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    losses = runpy.run_path(ROOT / "examples" / name)["main"]()
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*CONVOLUTIONAL[:2], pytest.param(CONVOLUTIONAL[2], marks=[pytest.mark.hub, pytest.mark.long])]
)
def test_an_example_with_convolutions_learns(tmp_path, name):
    """In a process of its own, since convolutions need optimised code."""
    code = "import runpy, sys; losses = runpy.run_path(sys.argv[1])['main'](); print(losses[-1] / losses[0])"
    process = start_python("-c", code, ROOT / "examples" / name, cwd=tmp_path, devices=2, environment={"XLA_FLAGS": ""})
    status, output = finish(process, 600)
    assert status == 0, output
    assert float(output.split()[-1]) < 0.5
