"""The parameters by which a task names the language model that it uses."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ValidationInfo, field_validator

from orchestrator import FileOrFolder, Params, Unkeyed
from tasks.lm.hub import HubModel, find_model, folder_of


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    columns: dict[str, int]
    """Where in a training it was taken."""


class ModelChoice(Params):
    revision: Annotated[str | None, Unkeyed] = None
    """A hub model's branch, tag or commit. The workspace remembers the commit that it first stood for."""
    model: HubModel | FileOrFolder
    """A name on the Hugging Face hub, or a folder."""
    precision: Literal["float32", "float64", "bfloat16", "float16"] = "float32"
    """The type that the weights are given, whatever their files hold."""

    @field_validator("model", mode="plain", json_schema_input_type=str)
    @classmethod
    def _find(cls, given: Any, info: ValidationInfo) -> Any:
        return find_model(given, info.data.get("revision"))

    def snapshots(self) -> list[Snapshot]:
        return [Snapshot(folder_of(self.model), {})]

    def describe_model(self) -> str:
        if isinstance(self.model, HubModel):
            return f"{self.model.name} at {self.model.commit[:12]}"
        return f"a folder with sha256 {self.model.digest[:12]}"

    def fetch(self) -> None:
        if isinstance(self.model, HubModel):
            self.model.folder()
