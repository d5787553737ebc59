import json
import warnings

import pytest

from tests.data.opening import dataset, everything, json_lines
from zerojax.data import Tokenizer
from zerojax.data.showing import show_rows

END, CALL = 258, 259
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

    def read(template, *records):
        settings = {"bos_token": "<bos>", "eos_token": "<eos>", "chat_template": template}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        path = json_lines(tmp_path / "a.jsonl", *records, {"text": "x" * 300})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            read.data = dataset(path, f"data.tokenizer={tmp_path}", "data.sequence_length=300")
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


def test_what_a_template_drops_is_counted_and_placed_at_every_start(read):
    template = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    whole = {"messages": [user("a"), reply("one")]}
    cut = {"messages": [{"role": "system", "content": "a"}, *whole["messages"]]}
    read(template, whole, cut, cut)
    (warning,) = read.warnings
    assert "in 2 records" in warning and "a.jsonl, line 2), the chat template leaves out the system prompt" in warning
    folder = read.data.reader.tokenizer.name
    with pytest.warns(UserWarning, match="in 2 records"):
        dataset(f"{folder}/a.jsonl", f"data.tokenizer={folder}", "data.sequence_length=300")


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
