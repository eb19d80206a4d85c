"""The public names for tasks of one's own, beside those of `orchestrator`. The built-in tasks are made of them too.

Importing this loads no torch, so a plan that uses it is still checked at once.
"""

from tasks.analysis.charts import Chart
from tasks.analysis.declarations import FigureChoice
from tasks.analysis.page import Section, write_page
from tasks.data.tables import TableRow, read_rows, typed_column
from tasks.data.text import lines
from tasks.data.tokens import Windows, vocabulary_size
from tasks.loading.choice import ModelTask
from tasks.training.module import ModuleTraining

__all__ = [
    "Chart",
    "FigureChoice",
    "ModelTask",
    "ModuleTraining",
    "Section",
    "TableRow",
    "Windows",
    "lines",
    "read_rows",
    "typed_column",
    "vocabulary_size",
    "write_page",
]
