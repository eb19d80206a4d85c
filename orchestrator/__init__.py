"""Plans, run on Ray and logged to MLflow. The names here are all that a task or a notebook needs."""

from orchestrator.checksums import checksums_of, first_damaged
from orchestrator.errors import InputError, JobError, suggest
from orchestrator.export import write_csv
from orchestrator.notebook import results
from orchestrator.storage import staged_file, staged_folder
from orchestrator.tables import as_text, stack
from orchestrator.task.base import Derived, Formerly, Params, ShardedTask, Task, TrainingTask, Unkeyed
from orchestrator.task.context import Context
from orchestrator.task.direct import run_task
from orchestrator.task.files import File, FileOrFolder, locate
from orchestrator.task.inputs import Gathered, Input, made_by, with_table
from orchestrator.task.keys import fingerprint
from orchestrator.task.memo import remember
from orchestrator.version import VERSION as __version__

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
    "as_text",
    "checksums_of",
    "fingerprint",
    "first_damaged",
    "locate",
    "made_by",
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
