import json
import warnings

import pytest

from tests.data.opening import dataset, everything, json_lines
from zerojax import ConfigError
from zerojax.data import Tokenizer
from zerojax.data.preview import show_rows

EOS, END, CALL = 257, 258, 259
OPENING = "{{ '(assistant)' if add_generation_prompt }}"
PLAIN = "{% for m in messages %}({{ m.role }}){{ m.content }}<end>{% endfor %}" + OPENING
# It keeps the reasoning of the last reply alone, and its prompt may open the reasoning for the model.
REASONING = (
    "{% for m in messages %}({{ m.role }}){% set parts = m.content.split('</think>') %}"
    "{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ m.reasoning_content or (parts[0][7:] if parts[1:]) }}</think>{% endif %}{{ parts[-1] }}<end>{% endfor %}"
    "{{ '(assistant)' ~ opener if add_generation_prompt }}"
)
# It refuses a result without a call, takes a null field for a call, and closes calls with a token of their own.
CALLS = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m in messages %}({{ m.role }})"
    "{% if m.role == 'tool' and 'tool_calls' not in loop.previtem %}{{ raise_exception('no call') }}{% endif %}"
    "{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}{{ f.name }}:{{ ARGUMENTS }}.<call>"
    "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}" + OPENING
)


def user(content):
    return {"role": "user", "content": content}


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


@pytest.fixture
def read(tmp_path):
    """Returns a function that gives the text of some records, with the counted tokens in brackets."""
    inner = Tokenizer().inner
    inner.add_special_tokens(["<bos>", "<eos>", "<end>", "<call>"])
    inner.save(str(tmp_path / "tokenizer.json"))

    def read(template, *records, ignore="", eos="<eos>"):
        settings = {"bos_token": "<bos>", "eos_token": eos, "chat_template": template}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        path = json_lines(tmp_path / "a.jsonl", *records)
        (filler := tmp_path / "b.txt").write_text("x" * 300)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            read.data = dataset(
                [path, filler],
                f"data.tokenizer={tmp_path}",
                "data.sequence_length=300",
                f"data.ignore_fields=[{ignore}]",
            )
        read.warnings = [str(warning.message) for warning in caught]
        batch = everything(read.data.training)
        size = (batch["segments"][0] == 1).sum()
        pairs = zip(batch["tokens"][0, :size].tolist(), [False, *batch["mask"][0]], strict=False)
        pieces = ((inner.decode([token], skip_special_tokens=False), counted) for token, counted in pairs)
        return "".join(f"[{piece}]" if counted else piece for piece, counted in pieces).replace("][", "")

    return read


@pytest.mark.parametrize(("opener", "expected"), [("", "[<think>hm"), ("<think>", "<think>[hm")])
@pytest.mark.parametrize("last", [reply("two", reasoning_content="hm"), reply("<think>hm</think>two")])
def test_the_loss_starts_where_the_generation_prompt_ends(read, opener, expected, last):
    messages = [user("a"), reply("<think>so</think>one"), user("(assistant)"), last]
    assert read(REASONING, {"messages": messages, "chat_template_kwargs": {"opener": opener}}) == (
        f"(user)a<end>(assistant)[one<end>](user)(assistant)<end>(assistant){expected}</think>two<end>]"
    )
    (warning,) = read.warnings
    assert "in 1 record" in warning and "leaves out reasoning" in warning


def test_generation_tags_decide_what_is_counted(read):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}>{{ m.content }}<end>{% endgeneration %}!{% endif %}{% endfor %}"
    )
    messages = [user("a"), reply("one", weight=0), user("b"), reply("two")]
    assert read(template, {"messages": messages}) == "a>one<end>!b[>two<end>]!"


@pytest.mark.parametrize("written", ["f.arguments | tojson", "'' + f.arguments", '\'{"n": "%s"}\' % f.arguments.n'])
@pytest.mark.parametrize("arguments", [{"n": "5"}, '{"n": "5"}'])
@pytest.mark.parametrize("stored", [list, json.dumps])
def test_calls_are_written_once_whichever_type_the_template_and_the_data_use(read, written, arguments, stored):
    calls = stored([{"function": {"name": "add", "arguments": arguments}}])
    messages = [user("a"), reply(None, tool_calls=calls), {"role": "tool", "content": "6"}, reply("six")]
    record = {"tools": stored([{"name": "add"}]), "messages": stored([{"tool_calls": None} | m for m in messages])}
    assert read(CALLS.replace("ARGUMENTS", written), record) == (
        'add;(user)a<end>(assistant)[add:{"n": "5"}.<call>](tool)6<end>(assistant)[six<end>]'
    )
    assert (read.warnings, read.data.training.rows.corpus.stop_tokens) == ([], [END, CALL])


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "one"}], "messages": None},
        {"conversation": json.dumps([user("a"), reply("one")])},
        {"instruction": "a", "input": None, "output": "one"},
        {"question": "a", "response": "one", "system_prompt": ""},
        {"prompt": [user("a")], "completion": [reply("one")]},
        {"prompt": [user("a")], "completion": "one"},
        {"messages": [user([{"type": "text", "text": "a"}]), reply([{"type": "text", "text": "on"}, "e"])]},
    ],
    ids=lambda record: next(iter(record)),
)
def test_the_common_forms_of_a_conversation_give_the_same_tokens(read, record):
    assert (read(PLAIN, record), read.warnings) == ("(user)a<end>(assistant)[one<end>]", [])


def test_an_instruction_keeps_its_other_fields_with_or_without_a_template(read):
    record = {"system": "s", "instruction": "a", "input": "b", "output": "one"}
    assert read(PLAIN, record) == "(system)s<end>(user)a\n\nb<end>(assistant)[one<end>]"
    assert read(None, record) == "s\n\n### Instruction:\na\n\nb\n\n### Response:\n[one<eos>]"


def test_replies_in_a_prompt_are_not_counted(read):
    record = {"prompt": [user("a"), reply("one"), user("b")], "completion": [reply("two")]}
    assert read(PLAIN, record) == "(user)a<end>(assistant)one<end>(user)b<end>(assistant)[two<end>]"


def test_what_is_skipped_is_counted_and_placed_at_every_start(read):
    read(PLAIN, {"messages": [user("a"), reply("one")]}, *[{"messages": [user("a")]}] * 2)
    (warning,) = read.warnings
    assert "in 2 records" in warning and "a.jsonl, line 2), there is no reply" in warning
    folder = read.data.reader.tokenizer.name
    with pytest.warns(UserWarning, match="in 2 records"):
        dataset([f"{folder}/a.jsonl", f"{folder}/b.txt"], f"data.tokenizer={folder}", "data.sequence_length=300")


CHAT = [user("a"), reply("one")]


@pytest.mark.parametrize(
    ("record", "field", "message"),
    [
        ({"messages": CHAT, "system": "s"}, "system", "template leaves out the system prompt"),
        ({"messages": CHAT, "tools": [{"name": "f"}]}, "tools", "template leaves out the list of tools"),
        ({"messages": [user("a"), reply("one", thinking="hm")]}, "thinking", "template leaves out reasoning"),
        ({"messages": CHAT, "context": "c"}, "context", "read by its 'messages', and has no place for 'context'"),
        ({"messages": CHAT, "response": "on"}, "response", "no place for 'response'"),
        ({"messages": CHAT, "text": "other"}, "text", "no place for 'text'"),
        ({"messages": CHAT, "conversations": [user("b"), reply("two")]}, "conversations", "no place for 'conv"),
        ({"prompt": CHAT[:1], "completion": "one", "history": [["q", "r"]]}, "history", "no place for 'history'"),
        ({"query": CHAT[:1], "answer": "one", "input": "i"}, "input", "no place for 'input'"),
        ({"question": "a", "response": "one", "answer": 1}, "answer", "no place for 'answer'"),
        ({"text": "other", "question": "a", "answer": "one"}, "text", "no place for 'question', 'answer'"),
    ],
)
def test_a_part_that_would_be_dropped_is_refused_until_its_field_is_ignored(read, record, field, message):
    template = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    assert read(template, record, ignore=field) == "(user)a<end>(assistant)[one<end>]"
    with pytest.raises(ConfigError, match=f"a.jsonl, line 1: .*{message}.* data.ignore_fields"):
        read(template, record)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [user([{"type": "image"}, "what?"]), reply("one")]}, "not text, such as an image"),
        ({"messages": [{"role": "user", "text": "a"}, reply("one")]}, "has 'text' but no 'content'"),
        ({"messages": [user("a"), {"role": "AI", "content": "one"}]}, "if 'ai' gives the replies, rename it"),
        ({"messages": [{"role": "system", "content": "s"}, *CHAT], "system": "other"}, "no place for 'system'"),
    ],
)
def test_a_conversation_that_cannot_be_read_whole_is_refused(read, record, message):
    with pytest.raises(ConfigError, match=f"a.jsonl, line 1: .*{message}"):
        read(PLAIN, record)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "P", "completion": "C", "input": "I", "System": "S", "context": "X"}, "S\n\nX\n\nI\n\nP[C<eos>]"),
        ({"prompt": "Say X.", "completion": " X", "context": "X", "answer": "X"}, "Say X.[ X<eos>]"),
        (
            {"instruction": "I", "question": "Q", "context": "X", "answer": "A"},
            "(user)I\n\nX\n\nQ<end>(assistant)[A<end>]",
        ),
        ({"text": "", "instruction": "", "query": "Q", "output": "", "answer": "A"}, "(user)Q<end>(assistant)[A<end>]"),
        ({"text": "Q: I A: O", "instruction": "I", "output": "O", "id": "7"}, "Q[: I A: O<eos>]"),
        ({"messages": CHAT, "prompt": "a", "text": "Q: a A: one"}, "(user)a<end>(assistant)[one<end>]"),
        ({"messages": CHAT, "tools": "null", "history": "[]"}, "(user)a<end>(assistant)[one<end>]"),
    ],
)
def test_each_part_of_a_record_reaches_the_row_once(read, record, expected):
    assert (read(PLAIN, record), read.warnings) == (expected, [])


def test_tools_need_a_template(read):
    with pytest.raises(ConfigError, match="no place for 'tools'"):
        read(None, {"instruction": "a", "output": "one", "tools": [{"name": "f"}]})


def test_prose_in_an_unknown_field_is_pointed_out(read):
    record = {"question": "a", "choices": ["one", "two", "three"], "answer": "one", "source": "web"}
    read(PLAIN, record)
    assert ["'choices' is no field of a record" in warning for warning in read.warnings] == [True]
    read(PLAIN, record, ignore="choices")
    assert read.warnings == []


@pytest.mark.parametrize("has_tags", [False, True])
@pytest.mark.parametrize(
    ("closing", "expected"),
    [
        (" END\n", "user:a END\nassistant:[one END\n]user:b END\nassistant:[two END\n<eos>]"),
        ("\n\n", "user:a\n\nassistant:[one\n\n]user:b\n\nassistant:[two\n\n<eos>]"),
        ("", "user:aassistant:[one]user:bassistant:[two<eos>]"),
        (" END<end>", "user:a END<end>assistant:[one END<end>]user:b END<end>assistant:[two END<end>]"),
    ],
)
def test_the_model_learns_to_stop_however_the_template_closes_a_reply(read, has_tags, closing, expected):
    tagged = "{% generation %}{{ m.content }}{% endgeneration %}" if has_tags else "{{ m.content }}"
    template = (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'user' %}{{ m.content }}{% else %}"
        + tagged
        + "{% endif %}"
        "{{ closing }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    messages = [*CHAT, user("b"), reply("two")]
    for later in [[]] + [[user("c"), reply("three", weight=0)]] * expected.endswith("<eos>]"):
        assert read(template, {"messages": messages + later, "chat_template_kwargs": {"closing": closing}}) == expected
        assert read.data.training.corpus.stop_tokens == [EOS if "<eos>" in expected else END]


def test_without_an_end_token_a_reply_needs_text_that_closes_it(read):
    template = "{% for m in messages %}({{ m.role }}){{ m.content }}.{% endfor %}" + OPENING
    assert read(template, {"messages": CHAT}, eos=None) == "(user)a.(assistant)[one.]"
    with pytest.raises(ConfigError, match="could not learn to stop"):
        read(template.replace("}}.", "}}"), {"messages": CHAT}, eos=None)


def test_an_end_token_is_not_doubled(read):
    assert read(None, {"text": "ab<eos>\n"}) == "a[b<eos>\n]"
    assert read(None, {"prompt": "a", "completion": "b<eos>"}) == "a[b<eos>]"
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    assert read(template, {"messages": [user("a"), reply("b<eos>")]}) == "a<eos>[b<eos>]"


def test_a_template_always_sees_the_same_date(read):
    assert read("{{ strftime_now('%F') }}" + PLAIN, {"messages": [reply("one")]}).startswith("2024-07-26(")


def test_rows_are_shown_with_the_counted_tokens_marked(read):
    read(PLAIN, {"messages": [user("é"), reply("one")]})
    shown = show_rows(read.data.training, 9, 0, read.data.reader.tokenizer.decode)
    assert "24 tokens, 4 counted\n(user)é<end>(assistant)⟦one<end>⟧" in shown
