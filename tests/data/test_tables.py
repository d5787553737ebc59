"""Tables give what the same records give in JSON Lines."""

import csv
import datetime
import gzip
import io
import json
import random
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv as arrow_csv
from pyarrow import feather, ipc, parquet

from tests.data.opening import dataset, everything, json_lines, table_of, tokens_of
from tests.data.tokenizers_for_tests import make_tokenizer
from zerojax import ConfigError
from zerojax.data.columns import Fields
from zerojax.data.delimited import read_delimited
from zerojax.data.tables import read_table

TEXTS = ["NA", "007", "1e3", "null", 'say "so", then; a|b\tc', "two\n\nlines\n", " „Gruß“ café €5 ", "# no comment"]
CHAT = [{"role": "user", "content": "say yes"}, {"role": "assistant", "content": "yes"}]
RECORDS = [
    *({"text": text, "id": number} for number, text in enumerate(TEXTS)),
    {"messages": CHAT},
    {"messages": [*CHAT, CHAT[0], CHAT[1] | {"weight": 0}], "system": "be brief"},
    {"prompt": "2+2=", "completion": " 4"},
    {"prompt": "", "completion": "alone"},
    {"text": ""},
    {"prompt": "", "completion": ""},
    {"instruction": "add", "input": "1 1", "output": "2"},
    {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "ho"}]},
]


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def write_stream(table, path):
    with ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=4)


def write_csv(table, path):
    rows = [[json.dumps(cell) if isinstance(cell, list) else cell for cell in r.values()] for r in table.to_pylist()]
    path.write_text(as_csv([table.column_names, *rows]), "utf-8")


def records_in(path):
    return [record for _, record in read_table(path, Fields(), lambda _: None)]


def texts_in(path, field="text"):
    return [record[field] for _, record in read_delimited(path, Fields(field), lambda _: None, lambda _: None)]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", lambda table, path: parquet.write_table(table, path, row_group_size=4)),
        ("a.parquet.gzip", lambda table, path: parquet.write_table(table, path, compression="gzip")),
        ("a.feather", feather.write_feather),
        ("a.arrow", write_stream),
        ("a.csv", write_csv),
    ],
)
def test_every_form_of_record_gives_the_rows_that_it_gives_in_json_lines(tmp_path, name, write):
    make_tokenizer(tmp_path / "t")
    settings = f"data.tokenizer={tmp_path}/t", "data.sequence_length=80"
    table = table_of(RECORDS).append_column("image", pa.array([b"\xff"] * len(RECORDS)))
    write(table.rename_columns([column.title() for column in table.column_names]), tmp_path / name)
    expected, found = (
        dataset(json_lines(tmp_path / "a.jsonl", *RECORDS), *settings),
        dataset(tmp_path / name, *settings),
    )
    np.testing.assert_equal(everything(found.training), everything(expected.training))
    assert found.identity.fingerprint == expected.identity.fingerprint


def test_a_value_that_json_has_no_type_for_is_written_as_text(tmp_path):
    parquet.write_table(pa.table({"question": ["when?"], "answer": [datetime.date(2001, 2, 3)]}), tmp_path / "a.pq")
    assert records_in(tmp_path / "a.pq") == [{"question": "when?", "answer": "2001-02-03"}]


@pytest.mark.parametrize("write", [parquet.write_table, write_stream])
def test_arrows_json_type_is_decoded_at_any_depth(tmp_path, write):
    values = ['say "é"\n', [{"type": "text", "text": "a"}], {"kept": None}, "[1]"]
    column = pa.array(map(json.dumps, values), pa.json_())
    offsets, keys = list(range(5)), pa.array(["key"] * 4)
    structs = pa.StructArray.from_arrays([column], ["content"])
    columns = {
        "text": (column, lambda value: value),
        "messages": (pa.ListArray.from_arrays(offsets, structs), lambda value: [{"content": value}]),
        "tools": (pa.LargeListArray.from_arrays(offsets, column), lambda value: [value]),
        "history": (pa.FixedSizeListArray.from_arrays(column, 1), lambda value: [value]),
        "documents": (pa.MapArray.from_arrays(offsets, keys, structs), lambda value: {"key": {"content": value}}),
    }
    path = tmp_path / ("a.arrow" if write is write_stream else "a.parquet")
    write(pa.table({name: array for name, (array, _) in columns.items()}), path)
    assert records_in(path) == [{name: wrap(value) for name, (_, wrap) in columns.items()} for value in values]


def test_parquets_own_json_type_is_decoded_without_arrows_schema(tmp_path):
    parquet.write_table(pa.table({"text": pa.array(['"a"'], pa.json_())}), tmp_path / "a.pq", store_schema=False)
    assert records_in(tmp_path / "a.pq") == [{"text": "a"}]


def test_the_nulls_that_a_struct_adds_do_not_reach_the_template(tmp_path):
    calls = [[{"name": "f", "arguments": arguments}] for arguments in ({"a": 1}, {"b": "c"})]
    records = [{"messages": [CHAT[0], {"role": "assistant", "content": None, "tool_calls": call}]} for call in calls]
    parquet.write_table(table_of(records), tmp_path / "a.parquet")
    assert records_in(tmp_path / "a.parquet") == records


@pytest.mark.parametrize("kind", [pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())])
def test_text_is_read_from_any_type_of_column_that_holds_it(tmp_path, kind):
    parquet.write_table(pa.table({"Body": pa.array(TEXTS).cast(kind), "text": TEXTS[::-1]}), tmp_path / "a.parquet")
    assert bytes(tokens_of(tmp_path / "a.parquet", "data.text_field=body")).decode() == "".join(TEXTS)


SAVED_AS = {
    "excel": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "hint and blank rows": lambda text: f"sep=,\n{text}\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: zstd(text.encode()),
}


@pytest.mark.parametrize("saved", SAVED_AS)
def test_a_csv_file_is_read_however_it_was_saved(tmp_path, saved):
    for separator in ",;\t|":
        for rows in (
            [["price, net", " TEXT"], *(["1,5", text] for text in TEXTS)],
            [["Text"], *([text] for text in TEXTS)],
        ):
            (tmp_path / "a.csv").write_bytes(SAVED_AS[saved](as_csv(rows, delimiter=separator)))
            assert texts_in(tmp_path / "a.csv") == TEXTS


@pytest.mark.parametrize("seed", range(8))
def test_any_cells_that_pyarrow_writes_are_read_back(tmp_path, seed):
    chance = random.Random(seed)
    texts = ["x" + "".join(chance.choices('ab ,;|\t"\n\\é🙂', k=chance.randrange(12))) for _ in range(30)]
    table = pa.table({"text": texts} | ({"other": texts[::-1]} if seed % 3 else {}))
    arrow_csv.write_csv(table, tmp_path / "a.csv", arrow_csv.WriteOptions(delimiter=",;\t|"[seed % 4]))
    assert texts_in(tmp_path / "a.csv") == texts


def test_the_first_accent_may_come_after_a_huge_cell(tmp_path):
    texts = ["a few words\n" * 200_000, "café"]
    (tmp_path / "a.csv").write_text(as_csv([["id", "text"], *enumerate(texts)]), "utf-8")
    assert texts_in(tmp_path / "a.csv") == texts


ABOVE_THE_HEADER = [
    "Ferry notices\n",
    "Ferry notices, spring edition\n",
    "Conversations\n\n",
    "Notices,,\n,,\n",
    '# exported on 3 May; "draft\n# by Anna\n',
    "Source: port office\nColumns: id, text\n",
    "Each row has an id, text, and nothing else\n",
    "Exported,2024-05-03\n",
]


@pytest.mark.parametrize("above", ["", *ABOVE_THE_HEADER])
@pytest.mark.parametrize("space", ["", " "])
def test_notes_above_the_header_and_spaces_after_separators_change_nothing(tmp_path, above, space):
    for separator in ",;\t|":
        cells = [as_csv([[text]], delimiter=separator)[:-1] for text in [*TEXTS, "text"]]
        for rows in ([["id", "text"], *(["1", c] for c in cells)], [["text", "id"], *([c, "1"] for c in cells)]):
            (tmp_path / "a.csv").write_text(above + "".join((separator + space).join(r) + "\n" for r in rows), "utf-8")
            assert texts_in(tmp_path / "a.csv") == [*TEXTS, "text"]


@pytest.mark.parametrize(
    ("name", "contents", "texts"),
    [
        ("a.csv", "Notices\ntext\none\ntwo", ["one", "two"]),
        ("a.csv", "text\nimages, text, and sound\nmore", ["images, text, and sound", "more"]),
        ("a.csv", "text\none\nsound, text\nwell, no", ["one", "sound, text", "well, no"]),
        ("a.csv", 'text\nwell, no\n"a; b"\n"one\ntwo"', ["well, no", "a; b", "one\ntwo"]),
        ("a.tsv", 'id\ttext\n1\t"Go."\n2\tHe went.', ['"Go."', "He went."]),
        ("a.tsv", 'id\ttext\n1\t"Go."\n2\t"He went."', ["Go.", "He went."]),
        ("a.csv", "id,text\n1, one\n2, two", [" one", " two"]),
        ("a.csv", "id,   text\n1,    one\n22,   two", ["one", "two"]),
        ("a.csv", "id,text\n1,one\n\ufeffid,text\n2,two", ["one", "two"]),
        ("a.csv", "id,text,,\n1,one,,\n2,two", ["one", "two"]),
        ("a.csv", 'id,text\n1,"one\ntwo, three"', ["one\ntwo, three"]),
        ("a.tsv", 'id\ttext\n1\t"one\ntwo"\n2\t5" nail', ["one\ntwo", '5" nail']),
        ("a.tsv", 'id\ttext\n1\t"Go.\n2\ta 5" nail"\n3\t"Stop."', ['"Go.', 'a 5" nail"', '"Stop."']),
        ("a.tsv", '"id"\t"text"\n1\t"Go.\n2\tStop."', ["Go.\n2\tStop."]),
    ],
)
def test_each_row_of_a_hand_made_file_is_one_record(tmp_path, name, contents, texts):
    (tmp_path / name).write_text(contents, "utf-8")
    assert texts_in(tmp_path / name) == texts


@pytest.mark.parametrize(("header", "prefix"), [("text", ""), ("id\ttext", "1\t")])
def test_a_file_that_was_written_without_quoting_keeps_its_quotes_and_commas(tmp_path, header, prefix):
    texts = ['"Well," she said, twice', '"open', "a; b, c"]
    (tmp_path / "a.tsv").write_text("\n".join([header, *(prefix + text for text in texts)]))
    assert bytes(tokens_of(tmp_path / "a.tsv")).decode() == "".join(texts)


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt.zst", "one two é"), ("a.jsonl.zst", '{"text": "one "}\n{"text": "two é"}')]
)
def test_zstd_is_read_through_all_its_frames(tmp_path, name, text):
    (tmp_path / name).write_bytes(zstd(text[:5].encode()) + zstd(text[5:].encode()))
    assert bytes(tokens_of(tmp_path / name)).decode() == "one two é"


def parquet_bytes(**columns):
    parquet.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", b"id;Review\n1;good", r"a.csv has no column 'text'.* are 'id', 'Review'; set data.text_field"),
        ("a.parquet", parquet_bytes(id=[1], body=["a"]), r"no column 'text'.* are 'id', 'body'; set data.text_field"),
        ("a.csv", b"Text,TEXT\na,b", "several columns for 'text'"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c,d\n', r"line 4: .*header has 2 cells, and this row has 3"),
        ("a.csv", b'id,text\n1,a\n2,"cut\nshort', r"line 3: not a valid row"),
        ("a.csv", b'text\na\n"cut\nshort', r"line 3: not a valid row"),
        ("a.tsv", b'id\ttext\n1\t"a\nb"\n2\t"bad" quote', r"line 4: not a valid row"),
        ("a.csv", b"id,text,\n1,one, two", "line 2: .*header has 2 cells, and this row has 3"),
        ("a.tsv", b'id\ttext\n1\t"Go.\n2\tWait.\n3\tStop."', "line 2: the quotes here and on line 4"),
        ("a.csv", b'id,text\n1,"Go.\n2,Stop."', "line 2: the quotes here and on line 3"),
        ("a.tsv", b'text\n"Go.\nStop."', "line 2: the quotes here and on line 3"),
        ("a.csv", b'text\n"Go.\nStop."\na 5" nail', "line 2: the quotes here and on line 3"),
        ("a.csv", b"kind,body\nimage,a.png\ntext,hello", "either line 1 or line 3 may be the header"),
        ("a.csv", b"Row id,Kind\n1,text", "either line 1 or line 2 may be the header"),
        ("a.csv", "text\nDéjà vu\n".encode() + b"it\x92s", "line 3: not text in UTF-8; save it as UTF-8"),
        ("a.csv", "text\nZażółć gęślą jaźń, proszę".encode("cp1250"), "line 2: not text in UTF-8"),
        ("a.csv", "text\nПаром отходит".encode("cp1251"), "line 2: not text in UTF-8"),
        ("a.csv", b"text,question,answer\npassage,who?,Anna", "line 2: .* no place for 'question', 'answer'"),
        ("a.parquet", parquet_bytes(text=pa.array(["{"], pa.json_())), "row 1: .* is not valid JSON"),
        ("a.csv", b"", "is empty"),
        ("a.csv", b"text\n", "is empty"),
        ("a.csv", b"PK\x03\x04", "save it as CSV"),
        ("a.csv.zst", zstd(b"text\n" + random.Random(0).randbytes(999).hex().encode())[:-9], "cannot read"),
        ("a.parquet", parquet_bytes(text=["a", None]), r"row 2: 'text' should be a string; got null"),
        ("a.parquet", parquet_bytes(text=[7]), r"row 1: 'text' should be a string"),
        ("a.parquet", parquet_bytes(text=[b"\xff"]), r"cannot read .*a.parquet as Parquet"),
        ("a.parquet", parquet_bytes(text=["a"])[:-9], r"cannot read .*a.parquet as Parquet"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet.gz", gzip.compress(parquet_bytes(text=["a"])), "decompress it"),
        ("a.arrow", b"", r"cannot read .*a.arrow as Arrow"),
        ("a.arrow", b"some words", r"cannot read .*a.arrow as Arrow"),
        ("a", parquet_bytes(text=["a"]), r"end its name in .parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_is_named_with_its_fault(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ConfigError, match=message):
        dataset(tmp_path / name)


def test_a_row_group_is_not_held_in_memory(tmp_path):
    chance = random.Random(0)
    parquet.write_table(pa.table({"text": [chance.randbytes(500).hex() for _ in range(40_000)]}), tmp_path / "a.pq")
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    held = [pa.total_allocated_bytes() - before for _ in read_table(tmp_path / "a.pq", Fields(), lambda _: None)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(held) == 40_000 and max(held) + peak < 15e6


@pytest.mark.parametrize(
    "text", ["Où est passé l'été ?", "Größe und Übermaß für Bäume", "It\u2019s \u201copen\u201d at £5"]
)
def test_a_table_in_excels_western_code_page_is_read(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(f"id,text\r\n1,{text}\r\n".encode("cp1252"))
    assert bytes(tokens_of(tmp_path / "a.csv")).decode() == text
