"""Files as people really save them give what clean ones give, or a message with the place and the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tempfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import InputError
from tasks.data import text
from tasks.data.tables import read_rows, text_among_numbers, typed_column
from tests.orchestrator.test_properties import seeded

TRICKY = ["null", "NA", "no", "007", "1e3", "é", "猫", "a, b", "a; b", 'say "hi"', "two\nlines", "x\u2028y", "a|b"]
cells = st.sampled_from(TRICKY) | st.text("ab,;\"' ", min_size=1).map(str.strip).filter(bool)


def saved(rows, form, title, newline, bom):
    header = [" Source", "TARGET "]
    if form == ".jsonl":
        return (
            bom + newline.join(json.dumps(dict(zip(header, row, strict=True)), ensure_ascii=False) for row in rows)
        ).encode()
    grid = [["My table, of 2026"], []] * title + [header, rows[0], ["", ""], *rows[1:]]
    if form == ".xlsx":
        book, file = openpyxl.Workbook(), io.BytesIO()
        for row in grid:
            book.active.append(row)
        book.save(file)
        return file.getvalue()
    csv.writer(file := io.StringIO(), delimiter=form).writerows(grid)
    return (bom + file.getvalue().replace("\r\n", "\n").replace("\n", newline).rstrip()).encode()


@seeded
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=4),
    st.sampled_from([",", ";", "\t", ".jsonl", ".xlsx"]),
    st.booleans(),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff"]),
)
def test_every_way_of_saving_a_table_reads_the_same(rows, form, title, newline, bom):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table" + (form if form.startswith(".") else ".csv"))
        path.write_bytes(saved(rows, form, title, newline, bom))
        assert [(row.cells["source"], row.cells["target"]) for row in read_rows(path, ["source", "target"])] == rows


@seeded
@given(
    st.lists(st.text("a\r\u2028\x85 é").map(lambda line: f"x{line}x"), min_size=2),
    st.sampled_from(["\n", " \r\n"]),
    st.booleans(),
)
def test_lines_end_at_line_feeds_alone(lines, newline, packed):
    with tempfile.TemporaryDirectory() as folder:
        path, data = Path(folder, "text.gz" if packed else "text"), ("\ufeff" + newline.join(lines)).encode()
        path.write_bytes(gzip.compress(data) if packed else data)
        assert list(text.lines(path)) == lines


def test_accents_and_column_names_are_taken_as_they_look(tmp_path):
    (path := tmp_path / "t.csv").write_text("Source,Noun Set\ncafe\u0301,1\n")
    assert next(read_rows(path, ["source"])).cells == {"source": "caf\u00e9", "noun_set": "1"}


def test_unquoted_tab_separated_text_keeps_its_quotation_marks(tmp_path):
    (path := tmp_path / "t.tsv").write_text('source\ttarget\n"Olá\t"Hello\nmundo"\tworld"\n')
    assert [row.cells["source"] for row in read_rows(path, ["source", "target"])] == ['"Olá', 'mundo"']


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.csv", "source,target\na,b\ncafé,c".encode("cp1252"), "t.csv:3: not UTF-8"),
        ("t.csv", "source,target\na,b".encode("utf-16"), "t.csv:1: not UTF-8"),
        ("t.csv", b'source,target\na,b\n"c,d\ne,f', "t.csv:3: a stray quotation mark"),
        ("t.csv", b"source,target\na", "t.csv:2: only 1 of 2 cells"),
        ("t.csv", b"source,target,Source\na,b,c", "t.csv:1: two columns are called 'source'"),
        ("t.csv.gz", gzip.compress(b"source,target\n" * 9)[:-9], "not a whole .gz file"),
        ("t.jsonl", b'{"source": "a", "target": "b"}\n{"source"', "t.jsonl:2: not valid JSON"),
        ("t.xlsx", b"source,target", "not a readable .xlsx file"),
        ("t.parquet", b"source,target", "not a readable Parquet file"),
        ("t.csv", b"x" * (text.MAX_LINE_BYTES + 1), "t.csv:1: a line of over 16 MiB"),
    ],
    ids=range(10),
)
def test_what_cannot_be_read_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        list(read_rows(tmp_path / name, ["source", "target"]))


@pytest.mark.parametrize("ending", [".gz", ".bz2", ".xz", ".zst"])
def test_compressed_files_are_unpacked_and_a_cut_one_is_named(tmp_path, ending):
    data = b"source,target\na,b\n"
    pack = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}.get(ending)
    packed = pack(data) if pack else pa.compress(data, "zstd", asbytes=True)
    (path := tmp_path / f"t?#.csv{ending}").write_bytes(packed)
    assert [row.cells for row in read_rows(path, ["source"])] == [{"source": "a", "target": "b"}]
    path.write_bytes(packed[:-6])
    with pytest.raises(InputError, match=f"not a whole {ending} file"):
        list(read_rows(path, ["source"]))


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (",", ["4.50", "-1.50", "1e-3"], [4.5, -1.5, 0.001]),
        (",", ["3", "NA", ""], [3, None, None]),
        (";", ["4,5", "-1", "2,25"], [4.5, -1.0, 2.25]),
        (",", ["007", "12", "3"], ["007", "12", "3"]),
        (",", ["NA", "EU", "3"], ["NA", "EU", "3"]),
        ("\t", ["1,234", "5", "6"], ["1,234", "5", "6"]),
    ],
)
def test_a_carried_column_is_numeric_where_it_holds_numbers(tmp_path, separator, cells, expected):
    (path := tmp_path / "t.csv").write_text(
        "\n".join(f"a{separator}{cell}" for cell in ["x", *cells]).replace("a", "k", 1)
    )
    assert repr(typed_column(list(read_rows(path, ["k"])), "x")) == repr(expected)


def test_a_column_that_one_cell_keeps_from_being_numbers_is_named():
    columns = {"rating": ["4.5", "about 5", "3"], "code": ["a", "b", "7"], "n": [1, 2, None]}
    assert list(text_among_numbers(columns)) == ["The column 'rating' is text, and not numbers, because of 'about 5'."]
