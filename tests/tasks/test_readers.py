"""Files as people really save them give what clean ones give, or a message with the place and the cause."""

import csv
import gzip
import io
import json
import tempfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import File, InputError
from tasks.readers import text
from tasks.readers.table import read_rows
from tasks.vignettes.nouns import read_pool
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
    assert read_rows(path, ["source"])[0].cells == {"source": "caf\u00e9", "noun_set": "1"}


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
        ("t.csv.gz", gzip.compress(b"source,target\n" * 9)[:-9], "not a whole gzip file"),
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
        read_rows(tmp_path / name, ["source", "target"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("n.txt", "null\nice cream\n007\nword\n"),
        ("n.txt", "\ufeffnull \r\n\r\nice cream\r\n007\r\nword"),
        ("n.txt", "null, ice cream\n007, word\n"),
        ("n.csv", "null;ice cream;\n;;\n007;word;\n"),
        ("n.csv", "Noun\nnull\nice cream\n007\nword\n"),
        ("n.csv", "My nouns\n\nnoun\nnull\nice cream\n007\nword\n"),
        ("n.tsv", "WORD\tfrequency\nnull\t1\nice cream\t2\n007\t3\nword\t4\n"),
        ("n.csv", "Nouns\nSet;Noun\na;null\nb;007\na;ice cream\nb;word\n"),
        ("n.json", '{"a": ["null", "ice cream"], "b": ["007", "word"]}'),
    ],
)
def test_every_way_of_saving_nouns_reads_the_same(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_pool(File.of(tmp_path / name), 2) == [["null", "ice cream"], ["007", "word"]]


def test_nouns_that_are_neither_sets_nor_a_list_are_refused(tmp_path):
    (tmp_path / "n.txt").write_text("a\nb\nc, d\ne\n")
    with pytest.raises(InputError, match=r"n\.txt:3: some lines have one noun and others several"):
        read_pool(File.of(tmp_path / "n.txt"), 2)
    (tmp_path / "n.txt").write_text("word,kind\ncat,animal\n")
    with pytest.raises(InputError, match="'word' could be a noun or a column's name"):
        read_pool(File.of(tmp_path / "n.txt"), 2)
