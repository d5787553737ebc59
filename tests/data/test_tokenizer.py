"""A tokenizer's files and templates. tests/models/test_transformers_folders.py holds them against transformers."""

import json
import sys

import pytest

from zerojax import ConfigError
from zerojax.data import Tokenizer
from zerojax.data.chat import ChatTemplate
from zerojax.data.template import Template, TemplateTimeout


def write(folder, **files):
    Tokenizer().inner.save(str(folder / "tokenizer.json"))
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"added_tokens_decoder": {"256": {"content": "<t>"}}}},
        {"tokenizer_config": {"additional_special_tokens": ["<t>"]}},
        {"tokenizer_config": {"extra_special_tokens": {"tide_token": "<t>"}}},
        {"special_tokens_map": {"pad_token": {"content": "<t>"}}},
        {"added_tokens": {"<t>": 256}},
    ],
)
def test_a_token_that_any_file_lists_is_one_token(tmp_path, files):
    tokenizer = Tokenizer(write(tmp_path, **files))
    assert (tokenizer.encode("a<t>b"), tokenizer.size) == ([97, 256, 98], 257)


def test_a_familys_class_brings_its_special_tokens_and_keeps_them_beside_another_model(tmp_path):
    tokenizer = Tokenizer(write(tmp_path, config={"model_type": "qwen3"}))
    assert tokenizer.encode("e\u0301<|endoftext|>") == [*"\u00e9".encode(), tokenizer.eos]
    (out := tmp_path / "out").mkdir()
    tokenizer.save(out, {"model_type": "llama"})
    assert Tokenizer(out).fingerprint == tokenizer.fingerprint


def test_a_malformed_list_of_tokens_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="cannot read the tokenizer of"):
        Tokenizer(write(tmp_path, tokenizer_config={"added_tokens_decoder": {"a": 1}}))


def test_templates_in_files_hide_the_listed_ones_and_any_list_of_tools_selects_tool_use(tmp_path):
    write(tmp_path, tokenizer_config={"chat_template": {"default": "listed", "rag": "listed"}})
    (tmp_path / "chat_template.jinja").write_text("plain{{ '!' if documents is not none }}")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tools")
    tokenizer = Tokenizer(tmp_path)
    chat = ChatTemplate(tokenizer.chat_template, tokenizer, tokenizer.templates.get("tool_use"))
    assert [chat.render([], tools=tools) for tools in (None, [], [{}])] == ["plain", "tools", "tools"]
    assert tokenizer.templates.get("rag") is None


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may not enforce a limit on memory")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ text.ljust(900000000) | length }}", "256 MiB"),
        ("{{ 'a' | center(900000000) | length }}", "256 MiB"),
        ("{{ ('%900000000s' % text) | length }}", "256 MiB"),
        ("{{ [[1]] | tojson(indent=900000000) | length }}", "256 MiB"),
        ("{% set n = namespace(s=text) %}{% for _ in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "256 MiB"),
        ("{{ text.ljust(9000000) }}", "text is too large"),
        ("{{ raise_exception(text.ljust(9000000)) }}", "fails on these messages"),
        ("x" * 2**21, "more than 1048576 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_template_that_takes_too_much_memory_is_refused_briefly(source, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        Template(source).render({"text": "a"})
    assert len(str(refusal.value)) < 400
    assert len(Template("{{ text }}{{ text }}").render({"text": "a" * 2**21})) == 2**22


def test_a_single_call_that_would_not_end_is_stopped(monkeypatch):
    template = Template("{{ ([[0] * n] * 99999) | sum(start=[]) | length }}")
    monkeypatch.setattr("zerojax.data.template._SECONDS", 0.05)
    with pytest.raises(TemplateTimeout, match="runs for more than"):
        template.render({"n": 9})
