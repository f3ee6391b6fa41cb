"""Users' code by name: `package.module:name` or `path/file.py:name`."""

import hashlib
import importlib
import importlib.util
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from qfleet_core.errors import QfleetError, did_you_mean


def load(path: str) -> Callable[..., Any]:
    where, _, name = path.rpartition(":")
    module = import_source(where)
    try:
        found = operator.attrgetter(name)(module)
    except AttributeError:
        raise QfleetError(f"{where} has no {name!r}.{did_you_mean(name, dir(module))}") from None
    if not callable(found):
        raise QfleetError(f"{path} must be a class or a function, not {type(found).__name__}.")
    return found


def import_source(where: str) -> ModuleType:
    if where.endswith(".py"):
        return _import_file(Path(where).expanduser().resolve())
    _search_last(Path.cwd())
    try:
        return importlib.import_module(where)
    except (ModuleNotFoundError, ValueError, TypeError) as error:
        raise QfleetError(f"Cannot import {where!r}: {error}.") from error


def path_of(code: str | Callable[..., Any]) -> str | None:
    """A name under which another process, in any folder, can load this. A notebook's has none."""
    if isinstance(code, str):
        where, _, name = code.rpartition(":")
        if where.endswith(".py"):
            return f"{Path(where).expanduser().resolve()}:{name}"
        module = sys.modules.get(where)
        return f"{_source_of(module)}:{name}" if module else code
    module = sys.modules.get(getattr(code, "__module__", ""))
    name = getattr(code, "__qualname__", "")
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not code:
        return None
    return f"{_source_of(module)}:{name}"


def is_users_own(module: ModuleType) -> bool:
    """Whether this is a source file outside Python's own folders, which other machines may lack."""
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or not Path(file).is_absolute():
        return False
    installed = file.startswith(str(Path(importlib.__file__).parents[1])) or "-packages" in file
    return not installed and not module.__name__.startswith(("qfleet.", "qfleet_"))


def _source_of(module: ModuleType) -> str:
    alone = is_users_own(module) and not module.__package__
    return str(module.__file__) if alone else module.__name__


def _import_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise QfleetError(f"There is no file {file}.")
    if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):
        return sys.modules[file.stem]
    # The hash keeps two files of one name, or one named like a library, apart.
    name = f"user_file_{hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        _search_last(file.parent)
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_last(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
