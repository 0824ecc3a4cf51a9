import pytest

from pipeline.core.encoding import decode
from pipeline.core.errors import InputError

WESTERN = ["state,target\ncafé, b\n", "it’s", "€5\n", "é", '{"state": "$$ #½"}', "a\n“b” – ü\n"]
OTHER = ["!!!???", "\x1b[31m\x1b[0m", "# coding: cp437\né", "a\0b and so on", "x,y\n猫,😀\n" * 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_exactly_however_little_it_is_like_prose(caplog, encoding):
    for text in ["", "猫", "😀😀", "Привет", *WESTERN, *OTHER]:
        assert decode(text.encode(encoding), "f")[0] == text
    assert not caplog.records


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_needs_no_mark(encoding):
    for text in ["“Yes,” he said", "state,target\n猫,b\n", WESTERN[0], WESTERN[4], "!!!???"]:
        assert decode(text.encode(encoding), "f")[0] == text


@pytest.mark.parametrize(
    "text", [*WESTERN, "plain\n" * 2000 + "naïve\n" + "plain\n" * 2000], ids=len
)
def test_one_accent_or_curly_quote_of_windows_1252_is_read_with_a_warning(caplog, text):
    assert decode(text.encode("cp1252"), "f")[0] == text
    line = next(n for n, line in enumerate(text.split("\n"), 1) if not line.isascii())
    (warning,) = caplog.messages
    assert warning.startswith(f"f, line {line} is not UTF-8, so the file is read as Windows-1252.")


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        ("a,Привет".encode("cp1251"), "Ïðèâåò"),
        ("Ελλάδα".encode("cp1253"), "ÅëëÜäá"),
        ("café ".encode() + b"caf\xe9", "Ã© café"),
        ("café".encode("utf-8-sig")[:-1], "ï»¿cafÃ"),
    ],
)
def test_the_warning_shows_text_that_is_garbled(caplog, data, shown):
    decode(data, "f")
    assert f"Save the file as UTF-8 if {shown!r} is garbled" in caplog.text


@pytest.mark.parametrize("data", ["、こんにちは".encode("shift_jis"), "café".encode("utf-16")[:-1]])
def test_bytes_in_no_known_encoding_are_refused(data):
    with pytest.raises(InputError, match=r"f, line 1: .* Save the file as UTF-8"):
        decode(data, "f")
