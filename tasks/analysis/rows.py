"""Selects and groups the rows of small tables, held as lists of dicts."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from orchestrator import Gathered, InputError, as_text, suggest

Row = dict[str, Any]
MOST_METRICS = 200
"""A table with more figures than this is not logged as metrics."""


def same(one: Any, other: Any) -> bool:
    """As a plan's author would see it: 10 is 10.0, and also the text `10` of a CSV file."""
    return bool(one == other) or as_text(one) == as_text(other)


def matches(row: Row, where: Mapping[str, Sequence[Any]]) -> bool:
    return all(any(same(row.get(name), value) for value in values) for name, values in where.items())


def require_columns(names: Iterable[str], columns: Collection[str], parameter: str) -> None:
    for name in names:
        if name not in columns:
            raise InputError(
                f"`{parameter}` names '{name}', which is not a column or axis here; {suggest(name, columns)}"
            )


def require_levels(
    where: Mapping[str, Sequence[Any]], known: Mapping[str, Sequence[Any]], parameter: str = "where"
) -> None:
    for name in where.keys() & known.keys():
        for value in where[name]:
            if not any(same(value, level) for level in known[name]):
                raise InputError(
                    f"`{parameter}` asks for {name} = {value}, which no row has; "
                    f"there is {', '.join(map(str, known[name][:20]))}."
                )


def levels(rows: Iterable[Row], name: str) -> list[Any]:
    """A column's distinct values, in order of appearance."""
    return list(dict.fromkeys(row.get(name) for row in rows))


def varying(rows: Sequence[Row], names: Iterable[str]) -> list[str]:
    return [name for name in names if len(levels(rows, name)) > 1]


def grouped(rows: Iterable[Row], names: Sequence[str]) -> list[tuple[Row, list[Row]]]:
    """Each combination of the named columns, with its rows, in order of appearance."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(name) for name in names), []).append(row)
    return [(dict(zip(names, values, strict=True)), members) for values, members in groups.items()]


def describe(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {as_text(value)}" for name, value in values.items() if value is not None)


def coordinate_names(cells: Gathered) -> list[str]:
    return list(dict.fromkeys(name for coordinates in cells.coordinates() for name in coordinates))


def uniform(rows: Sequence[Row]) -> list[Row]:
    """For saving: a column with both numbers and words becomes text."""
    names = dict.fromkeys(name for row in rows for name in row)
    mixed = [
        name for name in names if len({isinstance(row[name], str) for row in rows if row.get(name) is not None}) > 1
    ]
    return [row | {name: as_text(row[name]) for name in mixed if row.get(name) is not None} for row in rows]


def metric_name(figure: str, row: Row, names: Iterable[str]) -> str:
    """As in `repeat_surprisal/set_size 3/novel`."""
    given = [(name, row[name]) for name in names if row.get(name) is not None]
    return "/".join(
        [figure, *(level if isinstance(level, str) else f"{name} {as_text(level)}" for name, level in given)]
    )


def go_together(rows: Sequence[Row], one: str, other: str) -> bool:
    """Whether two columns vary one to one, as an axis does with the factor that it feeds."""
    return len(levels(rows, one)) == len(levels(rows, other)) == len(grouped(rows, [one, other])) > 1


def without_missing(rows: Sequence[Row], axes: Sequence[str], columns: Sequence[str]) -> tuple[list[Row], list[str]]:
    """Less the rows with an empty cell in a column that their own step fills; and a sentence about them."""
    kept, lacking = [], dict[str, None]()
    for _, members in grouped(rows, axes):
        filled = [name for name in columns if not all(_is_missing(row.get(name)) for row in members)]
        for row in members:
            lacking |= (empty := {name: None for name in filled if _is_missing(row.get(name))})
            kept += [] if empty else [row]
    return kept, [f"Left out are {len(rows) - len(kept):,} rows without a {' or '.join(lacking)}."] * bool(lacking)


def _is_missing(cell: Any) -> bool:
    return cell is None or cell != cell  # NaN is the one value that differs from itself.
