import pytest

from pipeline.core.encoding import decode
from pipeline.core.errors import InputError

WESTERN = ["state,target\ncafé, b\n", "it’s", "€5\n", "é", '{"state": "$$ #½"}', "a\n“b” – ü\n"]
OTHER = ["!!!???", "\x1b[31m\x1b[0m", "# coding: cp437\né", "a\0b and so on", "x,y\n猫,😀\n" * 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_exactly_however_little_it_is_like_prose(caplog, encoding):
    for text in ["", "猫", "😀😀", "Привет", *WESTERN, *OTHER]:
        assert decode(text.encode(encoding), "f") == text
    assert not caplog.records


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_needs_no_mark(encoding):
    for text in ["“Yes,” he said", "state,target\n猫,b\n", WESTERN[0], WESTERN[4], "!!!???"]:
        assert decode(text.encode(encoding), "f") == text


@pytest.mark.parametrize(
    "text", [*WESTERN, "plain\n" * 2000 + "naïve\n" + "plain\n" * 2000], ids=len
)
def test_one_accent_or_curly_quote_of_windows_1252_is_read_with_a_warning(caplog, text):
    assert decode(text.encode("cp1252"), "f") == text
    line = next(n for n, line in enumerate(text.split("\n"), 1) if not line.isascii())
    (warning,) = caplog.messages
    assert warning.startswith(f"f, line {line} is not UTF-8, so the file is read as Windows-1252.")


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        ("a,Привет".encode("cp1251"), "Ïðèâåò"),
        ("Ελλάδα".encode("cp1253"), "ÅëëÜäá"),
    ],
)
def test_the_warning_shows_text_that_is_garbled(caplog, data, shown):
    decode(data, "f")
    assert f"Save the file as UTF-8 if {shown!r} is garbled" in caplog.text


@pytest.mark.parametrize("data", ["、こんにちは".encode("shift_jis"), "café".encode("utf-16")[:-1]])
def test_bytes_in_no_known_encoding_are_refused(data):
    with pytest.raises(InputError, match=r"f, line 1: .* Save the file as UTF-8"):
        decode(data, "f")


@pytest.mark.parametrize("text", ["“CAFÉ”\n", "„Spaß“\n", "«\xa0été\xa0»\n", "où, à\xa0Paris\n"])
def test_windows_1252_that_is_utf8_in_part_by_chance_is_read(text):
    assert decode(text.encode("cp1252"), "f") == text


@pytest.mark.parametrize(
    ("parts", "line"),
    [
        ([("a\nété\n", "cp1252"), ("naïve\n", "utf-8")], 2),
        ([("naïve\n" * 3, "utf-8"), ("it’s\n", "cp1252")], 4),
        ([("a\n猫\n", "utf-8"), ("b\n", "utf-8"), ("é, b\n", "cp1252")], 4),
        ([("café ", "utf-8"), ("café", "cp1252")], 1),
        ([("Привет ", "utf-8"), ("café", "cp1252")], 1),
        ([("a\n", "utf-8-sig"), ("é\n", "cp1252")], 2),
        ([("a,b\n" * 30, "utf-16"), ("the sky is,blue\n", "utf-8")], 31),
    ],
)
def test_a_mixture_is_refused_at_the_line_that_is_not_utf8_or_else_the_odd_one(parts, line):
    with pytest.raises(InputError, match=f"f, line {line}: "):
        decode(b"".join(text.encode(encoding) for text, encoding in parts), "f")
