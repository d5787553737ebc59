import ast
import json

from tests.common import ROOT, finish, start_python

LAYERS = [  # each imports only from itself and those after it
    "check", "plan", "train", "export", "tasks", "models", "data", "engine", "checkpoint", "float8", "splitting",
    "tracing", "pipeline", "offload", "optim", "params", "loss", "metrics", "shared",
    "kernels", "sharding", "compiler", "config", "families", "commands", "importing", "hub", "hosts",
    "hlo", "loops", "interrupts", "compat", "trees", "decoding", "paths", "errors", "__version__",
]  # fmt: skip


def test_imports_point_downwards():
    upwards = []
    for file in set(ROOT.glob("zerojax/**/*.py")) - {ROOT / "zerojax/__init__.py"}:
        own = LAYERS.index(file.relative_to(ROOT).parts[1].removesuffix(".py"))
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = (
                    f"{'zerojax' if getattr(node, 'level', 0) else node.module}." if hasattr(node, "module") else ""
                )
                for name in (f"{prefix}{alias.name}.".split(".") for alias in node.names):
                    if name[0] == "zerojax" and name[1] not in LAYERS[own:]:
                        upwards.append(f"{file} imports {'.'.join(name)}")
    assert upwards == []


def test_importing_starts_no_backend_and_loads_nothing_of_the_trainers(tmp_path):
    code = "import json, sys, zerojax, jax; assert not jax._src.xla_bridge._backends; print(json.dumps([*sys.modules]))"
    status, output = finish(start_python("-c", code, cwd=tmp_path))
    assert status == 0, output
    heavy = {"grain", "tokenizers", "safetensors", "huggingface_hub", "matplotlib", "tensorboardX", "jinja2", "torch"}
    assert not heavy & set(json.loads(output.splitlines()[-1]))
