"""The `resources` of a step, as a plan writes them."""

from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    field_validator,
)

from orchestrator.errors import InputError
from orchestrator.task.base import Params


def _bytes(value: Any) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(value))
    except ValidationError:
        size = 0
    if size < 1 << 20:
        raise InputError("expected a size with its unit, such as 8GB or 512MiB.")
    return size


class Resources(Params):
    """What each worker of a job reserves. What is left out follows from the shape of the cluster."""

    cpus: PositiveFloat | None = None
    """CPUs per worker, which is also its number of threads."""
    gpus: Annotated[float, Field(ge=0)] | None = None
    """GPUs per worker. Below 1, jobs share a GPU; 0 keeps the job on CPUs."""
    memory: Annotated[int, BeforeValidator(_bytes, json_schema_input_type=int | str)] | None = None
    """Main memory per worker, such as 8GB."""
    accelerator: str | None = None
    """The type of GPU, as Ray names it: A100, H100, …"""
    workers: PositiveInt | None = None
    """A training's number of workers, or the most actors that a sharded job uses at once."""

    @field_validator("cpus", "gpus")
    @classmethod
    def _whole_above_one(cls, amount: float) -> float:
        if amount > 1 and not amount.is_integer():
            raise InputError("an amount above 1 must be whole; round it.")
        if 0 < amount < 0.001:
            raise InputError("the smallest share is 0.001; raise it.")
        return amount
