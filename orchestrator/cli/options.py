"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

DEFAULT_WORKSPACE = Path("workspace")


def _plan_names(incomplete: str) -> list[str]:
    from orchestrator.plan.reader import shipped_plans

    names = [*shipped_plans(), *(str(path) for path in Path(incomplete + "_").parent.glob("*.y*ml"))]
    return [name for name in names if name.startswith(incomplete)]


Plan = Annotated[
    str, Argument(metavar="PLAN", help="A plan file, or the name of a shipped plan.", autocompletion=_plan_names)
]
Step = Annotated[str, Argument(metavar="STEP", help="The name of a step.")]
WorkspaceFolder = Annotated[
    Path, Option("--workspace", envvar="ORCHESTRATOR_WORKSPACE", metavar="DIR", help="Where results are kept.")
]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Change a variable, an axis or STEP.PARAMETER.")
]
Where = Annotated[list[str] | None, Option("--where", metavar="AXIS=VALUE", help="Keep only these values of an axis.")]
Only = Annotated[list[str] | None, Option("--only", metavar="STEP", help="Run just this step and what it needs.")]
Force = Annotated[
    list[str] | None, Option("--force", metavar="STEP", help="Redo this step and all that follows from it.")
]
Afresh = Annotated[
    bool, Option("--afresh", help="With --force: start over, even where an earlier --force has yet to finish.")
]
TrackingUri = Annotated[
    str | None,
    Option(
        "--tracking-uri",
        envvar="MLFLOW_TRACKING_URI",
        metavar="URI",
        help="An MLflow store other than the workspace's own.",
    ),
]
Address = Annotated[
    str | None, Option("--address", envvar="RAY_ADDRESS", metavar="ADDRESS", help="A running Ray cluster.")
]
Partial = Annotated[bool, Option("--partial", help="Let every step that gathers go on without the cells that failed.")]
Retry = Annotated[bool, Option("--retry", help="Also try the jobs again that diverged or timed out.")]
