"""The folder `results/PLAN`: links to the results, named by step and axis values, and one page that lists them."""

import html
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from orchestrator.plan.study import Cell, Study
from orchestrator.storage import staged_file
from orchestrator.tables import as_text
from orchestrator.task.keys import digest
from orchestrator.workspace.provenance import without_secrets
from orchestrator.workspace.status import JobStatus, Reasons
from orchestrator.workspace.workspace import Workspace

LONGEST_NAME = 120
_STYLE = """body { font: 15px/1.5 system-ui, sans-serif; max-width: 66rem; margin: 2rem auto; padding: 0 1rem;
overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin: 1.8rem 0 0.2rem } li a { margin-right: 0.6rem }
p, ul { margin: 0.3rem 0 } .note { color: #666 } .missing { color: #a3300a }"""


def file_name(text: str) -> str:
    """Where it has to be changed, a short hash keeps distinct names apart."""
    safe = re.sub(r"[^\w.,=+-]+", "_", text).lstrip(".").encode()[:LONGEST_NAME].decode(errors="ignore")
    return safe if safe == text else f"{safe}-{digest(text)[:8]}"


def path_of(cell: Cell) -> Path:
    """Within a plan's folder."""
    return Path(cell.step, file_name(",".join(f"{axis}={as_text(value)}" for axis, value in cell.axes.items())))


def folder_of(workspace: Workspace, study: Study) -> Path:
    return workspace.root / "results" / file_name(study.plan.name)


def link(workspace: Workspace, study: Study, cell: Cell, output: Path) -> None:
    path = folder_of(workspace, study) / path_of(cell)
    target = os.path.relpath(output, path.parent)
    with suppress(OSError):  # Only a view, and something of the user's may stand there.
        if not (path.is_symlink() and str(path.readlink()) == target):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink():
                path.unlink()
            path.symlink_to(target)


def remove_links(folder: Path, keep: Callable[[Path], bool]) -> None:
    """Never anything but links to jobs, and the folders that they leave empty."""
    emptied = set[Path]()
    for parent, folders, files in os.walk(folder, topdown=False):
        for path in (Path(parent, name) for name in (*folders, *files)):
            with suppress(OSError):
                if path in emptied:
                    path.rmdir()
                elif path.is_symlink() and re.match(r"(\.\./)+jobs/", str(path.readlink())) and not keep(path):
                    path.unlink()
                else:
                    continue
                emptied.add(path.parent)


def refresh_folder(workspace: Workspace, study: Study, statuses: Mapping[str, JobStatus]) -> None:
    folder = folder_of(workspace, study)
    done = {folder / path_of(cell): (cell, each.folder) for cell in study.cells if (each := statuses[cell.key]).result}
    remove_links(folder, done.__contains__)
    for cell, job in done.values():
        if job:
            link(workspace, study, cell, job.output)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with staged_file(folder / "index.html", durable=False) as page:
            page.write_text(index_page(workspace, study, statuses, lambda _: True), "utf-8", "backslashreplace")


def _links(paths: Iterable[Path]) -> str:
    return " ".join(f'<a href="{quote(os.fsencode(path))}">{html.escape(path.name)}</a>' for path in paths)


def index_page(
    workspace: Workspace,
    study: Study,
    statuses: Mapping[str, JobStatus],
    has: Callable[[str], bool],
    more: Mapping[str, list[Path]] | None = None,
) -> str:
    """`has` tells which of a result's files are in the folder. `more` has other files, by step or for the plan."""
    plan, more, reasons = study.plan, more or {}, Reasons(study, workspace, dict(statuses))
    options = " ".join([*(f"--set {each}" for each in plan.overrides), *(f"--where {each}" for each in plan.where)])
    parts = [
        f"<h1>{html.escape(plan.name)}</h1><p>{html.escape(without_secrets(options))} {_links(more.get('', []))}</p>"
    ]
    for step in dict.fromkeys([*study.last_steps, *study.steps]):
        task = study.jobs[study.steps[step][0].key].task
        about = f"{task.__task__.name}: {(task.__doc__ or '').strip().partition(chr(10))[0]}".removesuffix(": ")
        parts.append(
            f'<h2>{html.escape(step)}</h2><p class="note">{html.escape(about)}</p><p>{_links(more.get(step, []))}</p>'
        )
        for name, why in dict.fromkeys(each for cell in study.steps[step] for each in cell.missing):
            parts.append(f'<p class="missing">Made without {html.escape(name)}: {html.escape(why)}</p>')
        items = []
        for cell in study.steps[step]:
            label, status = html.escape(cell.name.removeprefix(step).strip()), statuses[cell.key]
            if status.result:
                names = [name for name in status.result.files if has(name) and is_shown(name)]
                names.sort(key=lambda name: (not name.endswith(".html"), "/" in name))
                items += [f"<li>{label} {_links(path_of(cell) / name for name in names)}</li>"] * bool(names or label)
            else:
                items.append(f'<li class="missing">{label} {status.state}: {html.escape(reasons.of(cell))}</li>')
        parts.append(f"<ul>{''.join(items)}</ul>")
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    return (
        f'<!DOCTYPE html>\n<html lang="en">{head}<title>{html.escape(plan.name)}</title><style>{_STYLE}</style>\n'
        + "\n".join(parts)
    )


def is_shown(name: str) -> bool:
    """A result's loose files and figures are for people. Other folders hold weights and tokens."""
    return ("/" not in name or name.startswith("figures/")) and not is_weights(name) and name.isprintable()


def is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin", ".pt"))
