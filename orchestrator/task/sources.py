"""Users' own Python files: loaded from their text, and hashed without comments or formatting."""

import ast
import hashlib
import importlib.util
import json
import linecache
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

from orchestrator.errors import InputError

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


def load(source: Source, sources: Sequence[Source]) -> ModuleType:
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
    folders = [Path(sysconfig.get_path("stdlib")), *(ROOT / name for name in PACKAGES)]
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
