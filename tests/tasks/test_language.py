import json
import types

import numpy as np
import pytest

from tests.data.opening import json_lines
from tests.models.test_pretrained import TENSORS, write
from zerojax import load_config
from zerojax.data import Tokenizer
from zerojax.tasks import resolve_task


def test_the_export_and_the_sample_stop_at_the_token_that_closes_a_turn(tmp_path, monkeypatch):
    base = write(tmp_path / "base", vocab_size=258, eos_token_id=256)
    inner = Tokenizer().inner
    inner.add_special_tokens(["<eos>", "<over>"])
    inner.save(str(base / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<over>\n{% endfor %}"
    (base / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "chat_template": template}))
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [256], "top_k": 3}))
    path = json_lines(tmp_path / "a.jsonl", *[{"instruction": "a", "output": "b"}] * 9)
    _, task = resolve_task(load_config({"model": {"pretrained": base}, "data": {"path": path}}))
    task.write_assets(tmp_path)
    assert json.loads((tmp_path / "generation_config.json").read_text()) == {"eos_token_id": [256, 257], "top_k": 3}
    monkeypatch.setattr("zerojax.tasks.language.generate", lambda *_, stop, **__: sorted(stop))
    assert task.sample(types.SimpleNamespace(model=None)).endswith("assistant: <eos><over>")


def test_a_stored_head_is_kept_unless_it_is_the_embedding(tmp_path):
    def resolved(tensors):
        base = write(tmp_path / "base", tensors, tie_word_embeddings=True)
        config = {"model": {"pretrained": base}, "data": {"tokenizer": "bytes"}, "run": {"dir": tmp_path / "run"}}
        return resolve_task(load_config(config), for_training=True)

    assert resolved(TENSORS | {"lm_head.weight": np.float32(TENSORS["model.embed_tokens.weight"])})[
        0
    ].model.tie_embeddings
    with pytest.warns(UserWarning, match="lm_head.weight differs"):
        config, task = resolved(TENSORS)
    task.write_assets(tmp_path)
    assert not config.model.tie_embeddings
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False
