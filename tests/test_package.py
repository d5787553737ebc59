import ast
import importlib.util
import json
import sys

import pytest

from tests.common import ROOT, finish, start_python
from zerojax import ConfigError
from zerojax.models import resolve

LAYERS = [  # each imports only from itself and those after it. A few modules stand apart from their packages
    "check", "plan", "train", "export", "tasks", "models", "pytorch", "data", "engine", "checkpoint", "frontends",
    "fitting", "passes", "backends", "engine.spec", "pipeline", "offload", "analysis", "backends.remat", "fusion",
    "microbatches", "params.first_splits", "optim", "params", "loss", "metrics", "kernels", "graph", "shared",
    "sharding", "compiler", "config", "files", "runtime", "params.trees", "errors", "__version__",
]  # fmt: skip


def layer_of(parts):
    return LAYERS.index(module if (module := ".".join(parts[1:3])) in LAYERS else parts[1])


def test_imports_point_downwards():
    upwards = []
    for file in set(ROOT.glob("zerojax/**/*.py")) - {ROOT / "zerojax/__init__.py"}:
        layer = layer_of(file.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (f"{prefix}{alias.name}".split(".") for alias in node.names):
                    if name[0] == "zerojax" and name[1:] and layer_of(name) < layer:
                        upwards.append(f"{file} imports {'.'.join(name)}")
    assert upwards == []


def test_importing_starts_no_backend_and_loads_nothing_of_the_trainers(tmp_path):
    code = "import json, sys, zerojax, jax; assert not jax._src.xla_bridge._backends; print(json.dumps([*sys.modules]))"
    status, output = finish(start_python("-c", code, cwd=tmp_path))
    assert status == 0, output
    heavy = {"grain", "tokenizers", "safetensors", "huggingface_hub", "matplotlib", "tensorboardX", "jinja2", "torch"}
    assert not heavy & set(json.loads(output.splitlines()[-1]))


def test_without_the_extra_another_family_gets_the_command_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for name in [name for name in sys.modules if name.startswith("zerojax.pytorch")]:
        monkeypatch.delitem(sys.modules, name)
    (tmp_path / "config.json").write_text('{"model_type": "phi3"}')
    with pytest.raises(ConfigError, match=r"'phi3' is not built in, and .* pip install 'zerojax\[transformers\]'"):
        resolve({"model": {"pretrained": tmp_path}})
