"""Checks a report's `over`, which names the axes that are replicates."""

from collections.abc import Sequence

from orchestrator import Gathered, InputError, suggest


def coordinate_names(cells: Gathered) -> list[str]:
    return list(dict.fromkeys(name for coordinates in cells.coordinates() for name in coordinates))


def check_replicates(over: Sequence[str], cells: Gathered) -> None:
    names = coordinate_names(cells)
    for axis in over:
        if axis not in names:
            raise InputError(f"'{axis}' is not an axis that this step gathers; {suggest(axis, names)}", field="over")
