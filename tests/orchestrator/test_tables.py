"""Stacking and exporting tables, and names in MLflow."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator import stack
from orchestrator.cli.output import print_table
from orchestrator.results import write_file
from orchestrator.tracking.experiment import safe_key

TEXTS = ["=1+1", "+x", "-x", "@x", "null", "007", 'a "b",\nc', "[red]x[/red]"]


def test_stack_adds_axes_and_reconciles_columns():
    table = stack(
        [
            ({"a": 1, "x": 5}, pa.table({"x": [1], "item": [1]})),
            ({"a": "all"}, pa.table({"x": [2.5], "item": ["b"], "y": [0]})),
        ]
    )
    assert table.to_pydict() == {
        "a": ["1", "all"],
        "x_axis": [5, None],
        "x": [1.0, 2.5],
        "item": ["1", "b"],
        "y": [None, 0],
    }


def test_exports_are_exact_except_that_csv_guards_formulas(tmp_path):
    table = pa.table({"text": TEXTS, "number": [-0.1 - 0.2] * len(TEXTS)})
    for suffix in ("parquet", "jsonl", "csv"):
        write_file(table, tmp_path / f"t.{suffix}")
    assert pq.read_table(tmp_path / "t.parquet") == table
    assert [json.loads(line) for line in (tmp_path / "t.jsonl").read_text().splitlines()] == table.to_pylist()
    with (tmp_path / "t.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows] == ["'=1+1", "'+x", "'-x", "'@x", *TEXTS[4:]]
    assert rows[0]["number"] == "-0.30000000000000004"


def test_text_stays_text_on_the_terminal(capsys):
    print_table(pa.table({"text": ["[red]x[/red]", "\x1b[2J"]}))
    assert capsys.readouterr().out.split() == ["text", "[red]x[/red]", "\\x1b[2J"]


@pytest.mark.parametrize(
    "name", ["pass@1", "a=b", "a[0]", "acc%", "a//b", "a/", "../a", "..a", "/a", ".", "", "é x" * 200]
)
def test_mlflow_accepts_every_key(name):
    from mlflow.utils.validation import _validate_metric

    _validate_metric(safe_key(name), 1.0, 0, 0)
    assert safe_key(name) != safe_key(name + "?")
