"""The user's code travels with the run, to other processes and to nodes without its files."""

import importlib.abc
import importlib.util
import os
import sys
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import cloudpickle

from qfleet_core.errors import QfleetError
from qfleet_core.settings import imports
from qfleet_core.settings.config import Config


@dataclass(frozen=True)
class UserCode:
    """A config, with the source of each module of the user's that the driver has imported.

    It stays pickled until a role has prepared its process for the user's code.
    """

    settings: bytes
    sources: dict[str, tuple[str, bytes]]  # module -> its file and text
    search_path: list[str]
    folders: dict[str, str]  # the variables that a private Ray has changed

    @staticmethod
    def pack(config: Config, only: Collection[str] = tuple(Config.model_fields)) -> UserCode:
        try:
            settings = cloudpickle.dumps({k: v for k, v in config.given().items() if k in only})
        except Exception as error:
            raise QfleetError(
                f"The environment, network or loss cannot be sent to other processes: {error}. "
                "Define it in a file, or use in_process."
            ) from error
        shipped = (finder.sources for finder in sys.meta_path if isinstance(finder, _Shipped))
        sources = {name: source for each in shipped for name, source in each.items()}
        for name, module in list(sys.modules.items()):
            own = name != "__main__" and imports.is_users_own(module)
            if own and (file := Path(str(module.__file__))).is_file():
                sources[name] = (str(file), file.read_bytes())
        search_path = [str(Path(folder).absolute()) for folder in sys.path]
        folders = {name: os.environ[name] for name in ("HOME", "TMPDIR") if name in os.environ}
        return UserCode(settings, sources, search_path, folders)

    def unpack(self, on_drivers_node: bool) -> Config:
        if on_drivers_node:
            sys.path += [folder for folder in self.search_path if folder not in sys.path]
            os.environ.update(self.folders)
            tempfile.tempdir = None  # it has cached Ray's
        sys.meta_path.append(_Shipped(self.sources))  # last, so installed code comes first
        return Config(**cloudpickle.loads(self.settings))


class _Shipped(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    def __init__(self, sources: dict[str, tuple[str, bytes]]) -> None:
        self.sources = sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self.sources:
            return importlib.util.spec_from_loader(name, self)
        if any(other.startswith(f"{name}.") for other in self.sources):
            return ModuleSpec(name, None, is_package=True)  # a folder with no __init__.py
        return None

    def get_filename(self, name: str) -> str:
        return self.sources[name][0]

    def get_data(self, path: str) -> bytes:
        return dict(self.sources.values())[path]
