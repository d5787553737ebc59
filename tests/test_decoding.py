import io
import json
import random

import pytest

from tests.common import ROOT
from zerojax import ConfigError
from zerojax.decoding import decode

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
    "code": (ROOT / "zerojax/config/parsing.py").read_text("utf-8"),
    "coloured log": "\x1b[31mERROR\x1b[0m the disk is full\n",
}
# These look like other encodings or file formats, or contain control codes.
ODD_STARTS = ["%PDF-1.4", "GIF89a", "+/v8", "~{ab~}", "\x1b$B", '<meta charset="utf-16">', "a\x01b\x01", "N\bN\a"]


def read(data):
    return "".join(decode(io.BytesIO(data), "a.txt"))


@pytest.mark.parametrize("name", TEXTS)
def test_utf_8_is_never_misread_wherever_the_text_or_the_sample_ends(name):
    chance, source = random.Random(0), TEXTS[name] * (9000 // len(TEXTS[name]) + 1)
    for length in [*range(12), 30, 200, *[5000] * 8]:
        start = chance.randrange(len(source) - length)
        for prefix in ("", chance.choice(ODD_STARTS)):
            text = prefix + source[start : start + length]
            assert read(text.encode()) == read(text.encode("utf-8-sig")) == text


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
@pytest.mark.parametrize("text", [THAI, CHINESE], ids=["thai", "chinese"])
def test_utf_16_with_neither_a_mark_nor_ascii_is_refused_and_not_misread(text, encoding):
    with pytest.raises(ConfigError, match=r"a.txt, line 1: not text .* save it as UTF-8"):
        read(("".join(text.split()) * 100).encode(encoding))


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (b"one\ntwo\ncaf\xe9", 3),
        (b"one\r\ntwo\r\ncaf\xe9s", 3),
        (b"\xef\xbb\xbfone\ncaf\xe9\n", 2),
        (b"one\n" * 5000 + b"caf\xe9\n", 5001),
        (b"one\ntwo\0three\n", 2),
        (b"\xff" + random.Random(0).randbytes(999), 1),
    ],
    ids=["latin-1", "crlf", "after a mark", "past the sample", "nul", "binary"],
)
def test_bytes_that_are_not_text_are_named_by_their_line(data, line):
    with pytest.raises(ConfigError, match=f"a.txt, line {line}: not text"):
        list(decode(io.BytesIO(data), "a.txt", lambda text: text.read(7)))
