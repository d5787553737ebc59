import codecs
import gzip

import numpy as np
import pytest

from tests.data.opening import dataset, everything, json_lines, tokens_of
from tests.data.tokenizers_for_tests import TEXT, make_tokenizer
from zerojax import ConfigError
from zerojax.data import Tokenizer

SAVED_AS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}
CHAT = [
    {"role": "system", "content": "yes"},
    {"role": "user", "content": "say yes"},
    {"role": "assistant", "content": " yes "},
    {"role": "user", "content": "again"},
    {"role": "assistant", "content": "user\nyes é"},
]


@pytest.mark.parametrize("saved", SAVED_AS)
def test_files_give_the_same_tokens_however_they_were_saved(tmp_path, saved):
    suffix = ".gz" * (saved == "gzip")
    (tmp_path / f"a é.txt{suffix}").write_bytes(SAVED_AS[saved]("one\n\ntwo é 🙂\n"))
    (tmp_path / f"b.JSONL{suffix}").write_bytes(SAVED_AS[saved]('\n{"text": "three"}\n  \n# more\n{"text": "four é"}'))
    assert bytes(tokens_of(tmp_path)).decode() == "one\n\ntwo é 🙂\nthreefour é"


@pytest.mark.parametrize(
    "contents", ['{"text": "one"}\n', '[\n {"text": "one"}]', '{"text": "%s"}' % ("a" * 2**17)], ids=len
)
def test_records_under_a_text_files_name_are_refused(tmp_path, contents):
    (tmp_path / "a.txt").write_text(contents)
    with pytest.raises(ConfigError, match=r"a.txt holds JSON records.* end its name in .jsonl"):
        dataset(tmp_path)


def test_other_json_is_plain_text(tmp_path):
    (tmp_path / "a.ipynb").write_bytes(notebook := b'{"cells": [{"text": "one"}]}')
    assert bytes(tokens_of(tmp_path)) == notebook


def test_utf_16_without_a_mark_is_known_also_in_another_alphabet(tmp_path):
    (tmp_path / "a.txt").write_text("один два три", "utf-16-le")
    assert bytes(tokens_of(tmp_path)).decode() == "один два три"


def test_files_to_evaluate_on_are_not_trained_on(tmp_path):
    for name in ("train", "valid"):
        (tmp_path / name).write_text(name)
    assert bytes(tokens_of(tmp_path, f"eval.path={tmp_path}/valid")) == b"train"


def test_folders_globs_and_lists_give_each_file_once_in_order(tmp_path):
    for name in ("b/2.txt", "b/1.txt", "a[1].txt", "b/.hidden", "c/deep/3.md"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{name};")
    paths = [tmp_path / "b", f"{tmp_path}/**/*.md", tmp_path / "a[1].txt", tmp_path / "b/1.txt"]
    assert bytes(tokens_of(paths)) == b"b/1.txt;b/2.txt;c/deep/3.md;a[1].txt;"


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_a_long_text_gets_the_tokens_that_it_has_in_one_piece(tmp_path, kind):
    tokenizer = make_tokenizer(tmp_path / "t", kind)
    (tmp_path / "long.txt").write_text(TEXT, "utf-8")
    assert len(TEXT) > 2**18
    assert tokens_of(tmp_path / "long.txt", f"data.tokenizer={tmp_path}/t") == [*tokenizer.encode(TEXT).ids, 1]


def test_a_models_config_gives_the_end_token_that_its_tokenizer_does_not_name(tmp_path):
    make_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (tmp_path / "config.json").write_text('{"eos_token_id": 1}')
    assert (Tokenizer(tmp_path).eos, Tokenizer(tmp_path, eos_from_config=True).eos) == (None, 1)


def test_the_byte_tokenizer_is_the_same_in_its_exported_form():
    text = "".join(map(chr, range(1, 400))) + "🙂"
    assert Tokenizer().inner.encode(text).ids == list(text.encode())
    assert Tokenizer().decode(text.encode()) == text


def counted_text(tmp_path, record, *settings):
    tokenizer = make_tokenizer(tmp_path / "t")
    path = json_lines(tmp_path / "a.jsonl", record, record)
    (tmp_path / "ids.bin").write_bytes(bytes([1, 0] * 81))  # end tokens, which fill a row and have no loss
    settings = f"data.tokenizer={tmp_path}/t", "data.sequence_length=80", *settings
    batch = everything(dataset([path, tmp_path / "ids.bin"], *settings).training)
    return tokenizer.decode(batch["targets"][batch["mask"]].tolist(), skip_special_tokens=False)


def test_the_loss_is_on_replies_and_their_closing_tokens_alone(tmp_path):
    assert counted_text(tmp_path, {"messages": CHAT}) == "yes</s>user\nyes é</s>" * 2
    assert counted_text(tmp_path, {"messages": [*CHAT[:4], CHAT[4] | {"weight": 0}]}) == "yes</s>" * 2
    with pytest.raises(ConfigError, match=r"line 1: the chat template leaves out tool calls"):
        counted_text(tmp_path, {"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]})
    assert counted_text(tmp_path, {"prompt": "2+2=", "completion": " 4"}) == " 4</s>" * 2
    assert counted_text(tmp_path, {"body": "a b c", "messages": 0}, "data.text_field=body") == " b c</s>" * 2


def test_replies_are_found_in_a_template_that_rewrites_earlier_turns(tmp_path):
    (tmp_path / "own.jinja").write_text(
        "{% for m in messages %}[{{ m.role }}]{{ '(thinking)' if loop.last }}\n"
        "{%- generation %}{{ m.content.upper() }}{% endgeneration %}{{ eos_token }}{% endfor %}"
    )
    text = counted_text(tmp_path, {"messages": CHAT}, f"data.chat_template={tmp_path}/own.jinja")
    assert text == " YES </s>USER\nYES É</s>" * 2


def test_a_template_cannot_reach_python(tmp_path):
    (tmp_path / "own.jinja").write_text("{{ raise_exception.__globals__.os.mkdir('%s/made') }}" % tmp_path)  # noqa: UP031
    with pytest.raises(ConfigError, match=r"line 1: the chat template fails .* unsafe"):
        counted_text(tmp_path, {"messages": CHAT}, f"data.chat_template={tmp_path}/own.jinja")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}", "runs for more than"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "runs for more than"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{{ 10 ** 10 * 'a' }}", "too large"),
        ("{% if true %}" * 500 + "{% endif %}" * 500, "nested too deeply"),
        ("{# nothing #}", "writes nothing"),
    ],
    ids=lambda value: value[:20],
)
def test_a_template_that_would_not_end_is_stopped(tmp_path, monkeypatch, template, message):
    monkeypatch.setattr("zerojax.data.template._SECONDS", 0.05)
    (tmp_path / "own.jinja").write_text(template)
    with pytest.raises(ConfigError, match=message):
        counted_text(tmp_path, {"messages": CHAT}, f"data.chat_template={tmp_path}/own.jinja")


def test_token_files_are_read_where_they_lie_with_their_documents(tmp_path):
    make_tokenizer(tmp_path / "t")
    (tmp_path / "d").mkdir()
    np.array([5, 6, 1, 7, 300], np.uint16).tofile(tmp_path / "d/a.bin")
    np.save(tmp_path / "d/b.npy", np.array([[8, 9], [10, 11]]))
    header = np.pad([20240801, 7, 2], (0, 253)).astype(np.int32)
    (tmp_path / "d/c.bin").write_bytes(header.tobytes() + np.array([12, 13], np.uint32).tobytes())
    batch = everything(dataset(tmp_path / "d", f"data.tokenizer={tmp_path}/t").training)
    assert batch["targets"][batch["mask"]].tolist() == [6, 1, 300, 9, 11, 13]
    assert batch["segments"][:2].tolist() == [[1, 1, 1, 2], [1, 1, 2, 2]]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", None, r"cannot read data.path .*a.txt: nothing matches"),
        ("a.txt", b"", "is empty"),
        ("a.jsonl", b"\n \n", "is empty"),
        ("a.txt", b"abc", "has 3 tokens, too few"),
        ("a.txt", "é".encode() * 9, "token id 195, beyond model.vocab_size 128"),
        ("a.txt", b"one\ntwo\ncaf\xe9\n", r"a.txt, line 3: not text"),
        ("a.txt.gz", gzip.compress(b"abcdef" * 99)[:-9], r"cannot read .*a.txt.gz"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n', r"a.jsonl, line 3: not valid JSON"),
        ("a.json", b'{"text": "a"}\n[1]', r"line 2: it holds a list"),
        ("a.json", b'[\n{"text": "a"},\n7]', r"line 3, record 2: it holds a number"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"}\n', r"line 4: not valid JSON \(the array is not closed"),
        ("a.json", b'[\n{"text": "a"},\n{"text":\n b}]', r"line 4: not valid JSON"),
        ("a.jsonl", b'{"messages": "[{"}', r"line 1: 'messages' should be a list"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd\0", r"cannot read .*a.jsonl.zst"),
        ("a.bin", np.pad(np.int32([20240520, 1, 9]), (0, 257)).tobytes(), "header gives 9 tokens.* it has 1,040"),
        ("a.bin", np.pad(np.int32([20240520, 1, 7]), (0, 257)).tobytes(), "header gives 7 tokens"),
        ("a.jsonl", b'{"body": "a"}', r"line 1: .* this has 'body'; set data.text_field"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', r"line 1: .*the key 'text' has two values"),
        ("a.jsonl", b'{"text": null}', r"line 1: 'text' should be a string"),
        ("a.jsonl", rb'{"text": "\ud83d"}', r"line 1: .* surrogate"),
        ("a.jsonl", b'{"messages": [{"role": "assistant", "content": "a"}]}', "set data.chat_template"),
        ("a.bin", b"\1\0\2", "no multiple of uint16"),
        ("a.bin", b"\1\0\2\1" * 9, r"a.bin has the token id 258"),
        ("a.bin", np.arange(1, 20, dtype=np.int64).tobytes(), "data.token_dtype should be a wider"),
        ("a.npy", b"words", "cannot read the token file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_named_by_file_and_line(tmp_path, name, contents, message):
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(ConfigError, match=message):
        dataset(tmp_path / name, vocab_size=128)
