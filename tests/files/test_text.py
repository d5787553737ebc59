import io
import json
import random

import pytest

from tests.common import ROOT
from zerojax import ConfigError
from zerojax.files.text import decode

THAI = "วันนี้อากาศดีมาก เราจึงไปเดินเล่นที่สวน และซื้อผลไม้กลับบ้าน\n"
CHINESE = "今天天气很好，我们去公园散步。\n回家的路上买了一些水果。\n"
TEXTS = {
    "thai": THAI,
    "chinese": CHINESE,
    "japanese": "今日は天気がいいので、\n公園を散歩しました。\n",
    "korean": "오늘은 날씨가 좋아서 공원에 갔다.\n",
    "russian": "Сегодня хорошая погода, и мы гуляем.\n",
    "arabic": "الطقس جميل اليوم فذهبنا إلى الحديقة\n",
    "hindi": "आज मौसम अच्छा है और हम बाहर गए।\n",
    "french": "Où est passé l'été ?\n",
    "emoji": "🙂🎉 👍🏽 ok\n",
    "json": json.dumps({"text": THAI + CHINESE, "ids": [1, 22]}, ensure_ascii=False, separators=(",", ":")) + "\n",
    "coloured log": "\x1b[31mERROR\x1b[0m the disk is full\n",
    "code": (ROOT / "zerojax/config/syntax.py").read_text("utf-8"),
}
LIKE_OTHER_FORMATS = ["BMW ", "MZ", "ID3 tags ", "+/v8", "~{ab~}", '<meta charset="utf-16">']
LIKE_BINARY_DATA = ["%PDF-1.4", "GIF89a", "a\x01b\x01"]


def read(data):
    return "".join(decode(io.BytesIO(data), "a.txt"))


@pytest.mark.parametrize("name", TEXTS)
def test_utf_8_is_read_wherever_the_text_starts_and_ends(name):
    chance, source = random.Random(0), TEXTS[name] * (9000 // len(TEXTS[name]) + 1)
    for length in [*range(12), 30, 200, *[5000] * 8]:
        start = chance.randrange(len(source) - length)
        for prefix in ("", chance.choice(LIKE_OTHER_FORMATS)):
            text = prefix + source[start : start + length]
            assert read(text.encode()) == read(text.encode("utf-8-sig")) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_character_may_span_the_end_of_the_sample(encoding):
    for offset in range(4):
        text = "a" * offset + "ก 🙂 " * 40_000
        assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("text", LIKE_BINARY_DATA)
def test_utf_8_that_looks_like_binary_data_is_refused_until_it_has_a_mark(text):
    with pytest.raises(ConfigError, match=r"a.txt is not text.* UTF-8 with a byte-order mark"):
        read(text.encode())
    assert read(text.encode("utf-8-sig")) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_decides_however_short_the_text(encoding):
    for text in ["", "a", "ก", "🙂" * 3000, *TEXTS.values()]:
        assert read(f"\ufeff{text}".encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", TEXTS)
def test_utf_16_is_recognised_without_a_mark(name, encoding):
    for text in (TEXTS[name], (TEXTS[name] * 500)[:5000]):
        assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_thai_in_utf_16_with_neither_a_mark_nor_ascii_is_refused_and_not_misread(encoding):
    for length in [*range(1, 12), 3000]:
        with pytest.raises(ConfigError, match=r"a.txt.* not text.* save it as UTF-8"):
            read(("".join(THAI.split()) * 100)[:length].encode(encoding))


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (b"one\ntwo\ncaf\xe9", 3),
        (b"one\r\ntwo\r\ncaf\xe9s", 3),
        (b"\xef\xbb\xbfone\ncaf\xe9\n", 2),
        (b"one\n" * 60_000 + b"caf\xe9\n", 60_001),
        (b"one\n" * 100 + b"two\0three\n", 101),
    ],
    ids=["latin-1", "crlf", "after a mark", "past the sample", "nul"],
)
def test_bytes_that_are_not_text_are_named_by_their_line(data, line):
    with pytest.raises(ConfigError, match=f"a.txt, line {line}: not text"):
        list(decode(io.BytesIO(data), "a.txt", lambda text: text.read(701)))
