"""Finds tasks: through entry points, and in a plan's own files, whose code is hashed for their keys."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import json
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

from orchestrator.errors import InputError, did_you_mean, suggest
from orchestrator.task.base import BaseTask

_PREFIX = "_included_"
_GUARDED = "__guarded__"
_LOADERS = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "runpy")
ROOT = Path(__file__).resolve().parents[2]
"""The folder that holds the product's packages."""
PACKAGES = ("orchestrator", "tasks", "models")


@dataclass(frozen=True)
class Source:
    """A file as it was when the plan was read. Workers get this text, so later edits do not reach them."""

    path: Path
    text: str


def code_digest(text: str) -> str:
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16]


def _is_docstring(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _imports(text: str) -> set[str]:
    """The modules that a file imports. `*` stands for a name that it works out as it runs."""
    names = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.add(node.module)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names.add(str(node.args[0].value) if node.args and isinstance(node.args[0], ast.Constant) else "*")
    return names


def _reached(source: Source, sources: Sequence[Source]) -> list[Source]:
    """A file and the included files that it imports, directly or not."""
    reached = [source]
    for importer in reached:
        names = _imports(importer.text)
        reached += [other for other in sources if {other.path.stem, "*"} & names and other not in reached]
    return reached


def _is_keyed_by_code(source: Source) -> bool:
    classes = (node for node in ast.walk(ast.parse(source.text)) if isinstance(node, ast.ClassDef))
    return any("name" in (given := [each.arg for each in node.keywords]) and "version" not in given for node in classes)


def load_source(source: Source, sources: Sequence[Source]) -> ModuleType:
    """Run one of a plan's files. Later ones can import it by its name."""
    texts = "".join(f"{each.path}{each.text}" for each in _reached(source, sources))
    name = _PREFIX + hashlib.sha256(texts.encode()).hexdigest()[:16]
    importers = [other for other in sources if other != source and source.path.stem in _imports(other.text)]
    if importers and not _is_free(source):
        raise InputError(
            f"{importers[0].path} imports {source.path.stem}, which is an installed module and not this file; "
            "rename this file."
        )
    if name not in sys.modules:
        _guard_imports()
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(source.path)
        vars(module)["__code_digest__"] = "".join(code_digest(each.text) for each in _reached(source, sources))
        vars(module)[_GUARDED] = any(map(_is_keyed_by_code, sources))
        linecache.cache[module.__file__] = (len(source.text), None, source.text.splitlines(True), module.__file__)
        try:
            exec(compile(source.text, module.__file__, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    if _is_free(source):
        sys.modules[source.path.stem] = sys.modules[name]
    return sys.modules[name]


def _is_free(source: Source) -> bool:
    """Whether importing the file's name would find nothing that is installed."""
    name = source.path.stem
    if name in sys.modules:
        return sys.modules[name].__name__.startswith(_PREFIX)
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    return name.isidentifier() and (spec is None or (spec.has_location and not _is_installed(Path(spec.origin or ""))))


def _is_installed(module: Path) -> bool:
    module = module.resolve()
    # On a cluster's workers, each of the product's packages lies in a folder of its own.
    own = [Path(sys.modules[name].__path__[0]) if name in sys.modules else ROOT / name for name in PACKAGES]
    folders = [Path(sysconfig.get_path("stdlib")), *own]
    if {"site-packages", "dist-packages"} & {*module.parts} or any(module.is_relative_to(f.resolve()) for f in folders):
        return True
    for package in metadata.distributions():
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        home = Path(unquote(urlsplit(origin.get("url", "")).path))
        editable = origin.get("dir_info", {}).get("editable") and home.resolve() != ROOT
        files = (Path(str(file.locate())) for file in package.files or [] if file.name == module.name)
        if (editable and module.is_relative_to(home.resolve())) or any(file.resolve() == module for file in files):
            return True
    return False


@cache
def _guard_imports() -> None:
    """Refuse local code that an included file loads behind the plan's back: no key would notice an edit to it."""

    def guard(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "exec" or not isinstance(code := arguments[0], CodeType):
            return
        frame: FrameType | None = sys._getframe(1)
        while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _LOADERS:
            frame = frame.f_back
        path = Path(code.co_filename)
        if frame and frame.f_globals.get(_GUARDED) and path.is_file() and not _is_installed(path):
            raise InputError(
                f"{frame.f_code.co_filename}:{frame.f_lineno} loads {path}, whose edits would go unnoticed; "
                "list it under `include` before this file and import it by its name, or install it as a package."
            )

    sys.addaudithook(guard)


@cache
def claim_packages() -> None:
    """Import the packages installed beside this one, before a user's `tasks.py` or `models/` can take their names."""
    sys.path.insert(0, str(ROOT))
    try:
        for name in ("tasks", "models"):
            importlib.import_module(name)
    finally:
        del sys.path[0]


@cache
def _installed() -> dict[str, EntryPoint]:
    claim_packages()
    return {entry.name: entry for entry in entry_points(group="orchestrator.tasks")}


@cache
def version_of(task: type[BaseTask]) -> int | str:
    if task.__task__.version is not None:
        return task.__task__.version
    module = sys.modules[task.__module__]
    return getattr(module, "__code_digest__", None) or code_digest(inspect.getsource(module))


class Registry:
    """The tasks that one plan can use."""

    def __init__(self, sources: Sequence[Source] = ()) -> None:
        self.sources = tuple(sources)
        self._own: dict[str, type[BaseTask]] = {}
        taken = set(_installed())
        for source in sources:
            for task in _tasks_in(source, sources):
                if task.__task__.name in taken:
                    raise InputError(f"{source.path}: there already is a task '{task.__task__.name}'; rename this one.")
                taken.add(task.__task__.name)
                self._own[task.__task__.name] = task

    def names(self) -> list[str]:
        return sorted([*_installed(), *self._own])

    def find(self, name: str) -> type[BaseTask]:
        if name not in self._own and name not in _installed():
            otherwise = f"{suggest(name, self.names())} One of your own needs its file under a plan's `include`."
            raise InputError(f"unknown task '{name}'; {did_you_mean(name, self.names()) or otherwise}")
        task: type[BaseTask] = self._own.get(name) or _installed()[name].load()
        if missing := sorted(task.__abstractmethods__):
            raise InputError(f"the task '{name}' lacks a method; add {' and '.join(missing)} to {task.__name__}.")
        return task


def _tasks_in(source: Source, sources: Sequence[Source]) -> list[type[BaseTask]]:
    try:
        for each in sources:
            compile(each.text, each.path, "exec")
        module = load_source(source, sources)
        classes = [value for value in vars(module).values() if inspect.isclass(value) and issubclass(value, BaseTask)]
        tasks = [
            task for task in dict.fromkeys(classes) if task.__module__ == module.__name__ and "__task__" in vars(task)
        ]
        for task in tasks:
            task.model_rebuild()
    except SyntaxError as error:
        raise InputError(f"{error.filename}:{error.lineno}: {error.msg}.") from None
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(source.path)
        ]
        hint = " A file of your own must be listed before this one under `include`." * isinstance(error, ImportError)
        place = f"{source.path}:{lines[-1]}" if lines else source.path
        problem = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}.{hint}"
        raise InputError(str(error) if str(error).startswith(f"{place} ") else f"{place}: {problem}") from None
    return tasks
