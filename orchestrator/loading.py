"""Opens a plan against a workspace, which remembers the answers that its keys depend on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from orchestrator.plan.expand import expand
from orchestrator.plan.reader import find_plan, read_plan
from orchestrator.plan.study import Study
from orchestrator.task.memo import remembering
from orchestrator.workspace.jobs import Depth
from orchestrator.workspace.survey import Standing, survey
from orchestrator.workspace.workspace import Workspace


@dataclass(frozen=True)
class Loaded:
    study: Study
    workspace: Workspace
    memo: dict[str, str]

    depth: Depth = "quick"

    @cached_property
    def standings(self) -> dict[str, Standing]:
        """As they were when first asked for."""
        return survey(self.study, self.workspace, self.depth)


def load(
    plan: str, workspace: Path, overrides: Sequence[str] = (), where: Sequence[str] = (), depth: Depth = "quick"
) -> Loaded:
    opened = Workspace(workspace)
    memo = opened.memo()
    with remembering(memo):
        return Loaded(
            expand(read_plan(find_plan(plan), overrides, where), opened.has_former_defaults), opened, memo, depth
        )
