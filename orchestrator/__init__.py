"""Plans, run on Ray and logged to MLflow. The names here are all that a task or a notebook needs."""

from orchestrator.errors import InputError, JobError, suggest
from orchestrator.results import results
from orchestrator.storage import checksums_of, first_damaged, staged_file, staged_folder
from orchestrator.tables import as_table, as_text, read_table, stack, write_csv
from orchestrator.task.base import Derived, Formerly, Params, ShardedTask, Task, TrainingTask, Unkeyed
from orchestrator.task.context import Context
from orchestrator.task.files import File, FileOrFolder, locate, remember
from orchestrator.task.inputs import Gathered, Input, made_by, missing_from, with_table
from orchestrator.task.keys import fingerprint
from orchestrator.version import VERSION as __version__
from orchestrator.worker.run import run_task

__all__ = [
    "Context",
    "Derived",
    "File",
    "FileOrFolder",
    "Formerly",
    "Gathered",
    "Input",
    "InputError",
    "JobError",
    "Params",
    "ShardedTask",
    "Task",
    "TrainingTask",
    "Unkeyed",
    "__version__",
    "as_table",
    "as_text",
    "checksums_of",
    "fingerprint",
    "first_damaged",
    "locate",
    "made_by",
    "missing_from",
    "read_table",
    "remember",
    "results",
    "run_task",
    "stack",
    "staged_file",
    "staged_folder",
    "suggest",
    "with_table",
    "write_csv",
]
