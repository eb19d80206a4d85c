"""Checks the axes that a report gathers, and those of them that are replicates."""

from collections.abc import Collection, Sequence

from orchestrator import Gathered, InputError, suggest


def coordinate_names(cells: Gathered) -> list[str]:
    return list(dict.fromkeys(name for coordinates in cells.coordinates() for name in coordinates))


def check_axes(over: Sequence[str], cells: Gathered, taken: Collection[str]) -> None:
    """`taken` are the report's own columns."""
    names = coordinate_names(cells)
    if clash := next((name for name in names if name in taken), None):
        raise InputError(f"the report has a column '{clash}' of its own; rename that axis, which reruns nothing else.")
    for axis in over:
        if axis not in names:
            raise InputError(f"'{axis}' is not an axis that this step gathers; {suggest(axis, names)}", field="over")
