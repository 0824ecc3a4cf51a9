"""Pairs and corpora as people have them: compressed, in Arrow, or saved by Hugging Face."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import InputError
from pipeline.pairs.read import read_pairs
from pipeline.workflows.corpus.documents import documents, files_of

ROWS = [{"state": f"Le café {number}", "target": " 猫"} for number in range(4)]
COMPRESSIONS = {
    "": bytes,
    ".gz": gzip.compress,
    ".xz": lzma.compress,
    ".bz2": bz2.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def columnar(rows, writer):
    table, sink = pa.Table.from_pylist(rows), io.BytesIO()
    with writer(sink, table.schema) as file:
        file.write_table(table)
    return sink.getvalue()


FORMATS = {
    ".csv": lambda rows: "".join(
        f"{a},{b}\n" for a, b in [rows[0], *map(dict.values, rows)]
    ).encode(),
    ".jsonl": lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(),
    ".parquet": lambda rows: columnar(rows, pq.ParquetWriter),
    ".arrow": lambda rows: columnar(rows, pa.ipc.new_stream),
    ".feather": lambda rows: columnar(rows, pa.ipc.new_file),
}


def rows_in(path):
    return read_pairs(path).table.select(["state", "target"]).to_pylist()


def states_in(path):
    return [{"state": text, "target": " 猫"} for text in documents(files_of(str(path)), "state")]


def save_to_disk(folder, rows):
    folder.mkdir(parents=True)
    names = [f"data-0000{number}-of-00002.arrow" for number in range(2)]
    for name, part in zip(names, (rows[:1], rows[1:]), strict=True):
        (folder / name).write_bytes(FORMATS[".arrow"](part))
    (folder / "state.json").write_text(
        json.dumps({"_data_files": [{"filename": n} for n in names]})
    )
    (folder / "dataset_info.json").write_text("{\n}")


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_in_every_compression(tmp_path, form, compression):
    data, pack = FORMATS[form](ROWS), COMPRESSIONS[compression]
    path = tmp_path / f"part{form}{compression}"
    path.write_bytes(pack(data[:30]) + pack(data[30:]))  # as a parallel compressor writes
    assert rows_in(path) == states_in(path) == states_in(tmp_path) == ROWS
    if compression or form not in (".csv", ".jsonl"):
        path.write_bytes(path.read_bytes()[:-12])
        for read in (rows_in, states_in):
            with pytest.raises(InputError, match="may be cut short"):
                read(path)


def test_a_saved_data_set_is_its_listed_files(tmp_path, caplog):
    save_to_disk(tmp_path / "train", ROWS)
    assert rows_in(tmp_path / "train") == states_in(tmp_path / "train") == ROWS
    save_to_disk(tmp_path / "test", ROWS[:2])
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    assert states_in(tmp_path) == ROWS[:2] + ROWS
    assert not caplog.messages
    (tmp_path / "train" / "cache-1f.arrow").write_bytes(FORMATS[".arrow"](ROWS))
    assert len(states_in(tmp_path)) == 6 and "train/cache-1f.arrow" in caplog.text
    with pytest.raises(InputError, match="has 2 splits"):
        rows_in(tmp_path)


def test_no_file_of_a_corpus_is_passed_over_in_silence(tmp_path, caplog):
    (tmp_path / "0.jsonl").write_bytes(FORMATS[".jsonl"](ROWS))
    for name in ("1.jsonl.lz4", "2.jsonl.lz4", "notes.md"):
        (tmp_path / name).write_text("unread")
    assert states_in(tmp_path) == ROWS
    assert "(3, such as 2.jsonl.lz4, notes.md)" in caplog.text
    (tmp_path / "3.jsonl").symlink_to(tmp_path / "never fetched")
    for corpus in (tmp_path, tmp_path / "*.jsonl"):
        with pytest.raises(InputError, match=r"3\.jsonl cannot be read"):
            states_in(corpus)


def tar():
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("empty.txt"))
    return sink.getvalue()


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (tar(), "x-tar"),
        (b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n", "pdf"),
        (b"SQLite format 3\0", "sqlite"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
@pytest.mark.parametrize("read", [rows_in, states_in])
def test_what_is_not_text_is_refused_as_what_it_is(tmp_path, data, kind, read):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(InputError, match=kind):
        read(tmp_path / "file")


def test_a_corpus_of_unknown_bytes_is_refused(tmp_path):
    (tmp_path / "file").write_bytes(pickle.dumps(["some words"] * 9))
    with pytest.raises(InputError, match="binary data"):
        states_in(tmp_path / "file")


def test_a_corpus_that_changes_its_encoding_far_in_is_refused_with_the_line(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.pairs.input_file._SAMPLE", 64)
    for first, second, line in (("cp1252", "utf-8", 1), ("utf-8", "cp1252", 51)):
        (tmp_path / "a.txt").write_bytes("café\n".encode(first) * 50 + "café\n".encode(second))
        with pytest.raises(InputError, match=f"line {line}: "):
            states_in(tmp_path / "a.txt")


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.slow
def test_a_long_cell_is_refused_before_the_file_is_expanded(tmp_path, form):
    rows = ROWS[:2] + [{"state": "a b " * 50_000, "target": " b"}] * 400
    (path := tmp_path / f"pairs{form}.zst").write_bytes(COMPRESSIONS[".zst"](FORMATS[form](rows)))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"(row|line) [34]: state .*limit of 100,000"):
            read_pairs(path)
        assert tracemalloc.get_traced_memory()[1] < 40e6  # of the 80 MB that it holds
    finally:
        tracemalloc.stop()


def test_a_file_that_expands_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.pairs.input_file.LARGEST_FILE", 1000)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(FORMATS[".csv"](ROWS * 100)))
    with pytest.raises(InputError, match="expands to over the limit"):
        rows_in(tmp_path / "a.csv.gz")
