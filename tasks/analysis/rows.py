"""Selects and groups the rows of small tables, held as lists of dicts."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from orchestrator import Gathered, InputError, as_text, suggest

Row = dict[str, Any]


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


def require_levels(where: Mapping[str, Sequence[Any]], known: Mapping[str, Sequence[Any]]) -> None:
    for name in where.keys() & known.keys():
        for value in where[name]:
            if not any(same(value, level) for level in known[name]):
                raise InputError(
                    f"`where` asks for {name} = {value}, which no row has; "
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
