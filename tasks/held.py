"""Keeps one of a model's snapshots in memory from shard to shard."""

from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

Model = TypeVar("Model")


class Held(Generic[Model]):
    def __init__(self, load: Callable[[Path], Model]) -> None:
        self._load = load
        self._held: dict[Path, Model] = {}

    def get(self, folder: Path) -> Model:
        if folder not in self._held:
            self._held.clear()  # First, since two may not fit on the device.
            self._held[folder] = self._load(folder)
        return self._held[folder]
