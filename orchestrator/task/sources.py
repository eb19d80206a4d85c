"""Users' own Python files: loaded from their text, and hashed without comments or formatting."""

import ast
import hashlib
import importlib.util
import linecache
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

_PREFIX = "_included_"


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
    names = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.add(node.module)
    return names


def _reached(source: Source, sources: Sequence[Source]) -> list[Source]:
    """A file and the included files that it imports, directly or not."""
    reached = [source]
    for importer in reached:
        names = _imports(importer.text)
        reached += [other for other in sources if other.path.stem in names and other not in reached]
    return reached


def load(source: Source, sources: Sequence[Source]) -> ModuleType:
    """Run one of a plan's files. Later ones can import it by its name, unless an installed module has that name."""
    texts = "".join(f"{each.path}{each.text}" for each in _reached(source, sources))
    name = _PREFIX + hashlib.sha256(texts.encode()).hexdigest()[:16]
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(source.path)
        vars(module)["__code_digest__"] = "".join(code_digest(each.text) for each in _reached(source, sources))
        linecache.cache[module.__file__] = (len(source.text), None, source.text.splitlines(True), module.__file__)
        try:
            exec(compile(source.text, module.__file__, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    if _is_free(source.path.stem):
        sys.modules[source.path.stem] = sys.modules[name]
    return sys.modules[name]


def _is_free(name: str) -> bool:
    if name in sys.modules:
        return sys.modules[name].__name__.startswith(_PREFIX)
    return name.isidentifier() and importlib.util.find_spec(name) is None
