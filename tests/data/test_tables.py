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


def texts_in(path, field="text"):
    return [record[field] for _, record in read_delimited(path, field, lambda _: None, lambda _: None)]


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
    assert found.fingerprint == expected.fingerprint


def test_a_value_that_json_has_no_type_for_is_written_as_text(tmp_path):
    parquet.write_table(pa.table({"question": ["when?"], "answer": [datetime.date(2001, 2, 3)]}), tmp_path / "a.pq")
    assert bytes(tokens_of(tmp_path / "a.pq")).endswith(b"2001-02-03")


def test_the_nulls_that_a_struct_adds_do_not_reach_the_template(tmp_path):
    calls = [[{"name": "f", "arguments": arguments}] for arguments in ({"a": 1}, {"b": "c"})]
    records = [{"messages": [CHAT[0], {"role": "assistant", "content": None, "tool_calls": call}]} for call in calls]
    parquet.write_table(table_of(records), tmp_path / "a.parquet")
    assert [record for _, record in read_table(tmp_path / "a.parquet", "text", lambda _: None)] == records


@pytest.mark.parametrize("kind", [pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())])
def test_text_is_read_from_any_type_of_column_that_holds_it(tmp_path, kind):
    parquet.write_table(pa.table({"Body": pa.array(TEXTS).cast(kind), "text": TEXTS[::-1]}), tmp_path / "a.parquet")
    assert bytes(tokens_of(tmp_path / "a.parquet", "data.text_field=body")).decode() == "".join(TEXTS)


SAVED_AS = {
    "excel": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "cp1252": lambda text: text.encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "hint and blank rows": lambda text: f"sep=,\n{text}\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode("cp1252")),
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


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_after_a_huge_cell(tmp_path, encoding):
    texts = ["a few words\n" * 200_000, "café"]
    (tmp_path / "a.csv").write_text(as_csv([["id", "text"], *enumerate(texts)]), encoding)
    notes = []
    assert [r["text"] for _, r in read_delimited(tmp_path / "a.csv", "text", lambda _: None, notes.append)] == texts
    assert ["read as Windows-1252" in note for note in notes] == [True] * (encoding == "cp1252")


@pytest.mark.parametrize(("header", "prefix"), [("text", ""), ("id\ttext", "1\t")])
def test_a_file_that_was_written_without_quoting_keeps_its_quotes_and_commas(tmp_path, header, prefix):
    texts = ['"Well," she said, twice', '"open', "a; b, c"]
    (tmp_path / "a.tsv").write_text("\n".join([header, *(prefix + text for text in texts)]))
    with pytest.warns(UserWarning, match="quotes .* are read as text"):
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
    held = [pa.total_allocated_bytes() - before for _ in read_table(tmp_path / "a.pq", "text", lambda _: None)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(held) == 40_000 and max(held) + peak < 15e6
