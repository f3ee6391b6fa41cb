"""Settings from YAML and from the command line, and back to YAML."""

import re
from pathlib import Path
from typing import Any

import yaml

from qfleet_core.errors import QfleetError
from qfleet_core.settings.config import ARGUMENTS, CODE

MAX_BYTES = 2**18
SUFFIXES = (".yaml", ".yml")
_NULLS = ("~", "null", "Null", "NULL", "")


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars: `off` is a word, `010` is ten, `1:30` is text and `1e-4` a number."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            name = normal_key(str(key.value))
            if name in seen:
                raise QfleetError(f"{key.value} is set twice (line {key.start_mark.line + 1}).")
            seen.add(name)
        return super().construct_mapping(node, deep)

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # a few lines of them can unfold into gigabytes
            raise QfleetError("YAML aliases (*name) are not supported.")
        return super().compose_node(parent, index)


class _Dumper(yaml.SafeDumper):
    """Quotes text that either version of YAML would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _kind, _pattern in {
    "null": "|".join(_NULLS),
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d[\d_]{0,99}",
    "float": r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d+)([eE][-+]?\d+)?|[-+]?\.inf",
}.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(
            f"tag:yaml.org,2002:{_kind}", re.compile(f"(?:{_pattern})$"), None
        )
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value.replace("_", "")))


def normal_key(key: str) -> str:
    return key.strip().replace("-", "_")


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise QfleetError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise QfleetError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
    settings = _parse(data, str(path)) or {}
    if not isinstance(settings, dict):
        raise QfleetError(f"{path} must hold lines of the form `key: value`.")
    settings = {normal_key(str(key)): value for key, value in settings.items()}
    settings = {k: v for k, v in settings.items() if k not in ARGUMENTS or v is not None}
    for key in CODE:
        # Code is found beside the file that names it, wherever the command is run.
        where, _, name = str(settings.get(key)).rpartition(":")
        if where.endswith(".py") and (path.parent / where).exists():
            settings[key] = f"{path.parent / where}:{name}"
    return settings


def assignments(pairs: list[str]) -> dict[str, Any]:
    """Settings from `KEY=VALUE` texts. `env_args.NAME=VALUE` sets one argument."""
    settings: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise QfleetError(f"--set takes KEY=VALUE, not {pair!r}.")
        section, dot, name = key.partition(".")
        if dot:
            place = settings.setdefault(normal_key(section), {})
        else:
            place, name = settings, normal_key(key)
        if not isinstance(place, dict) or name in place:
            raise QfleetError(f"{key} is set twice.")
        verbatim = not dot and (
            name == "out" or (name in ("address", "from_run") and text not in _NULLS)
        )
        place[name] = text if verbatim else _parse(text, key)
    return settings


def flattened(settings: dict[str, Any]) -> dict[str, Any]:
    """With each entry of a dict as a setting of its own, such as `env_args.gravity`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{name}": entry for name, entry in value.items()}
        else:
            flat[key] = value
    return flat


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise QfleetError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None


def dump(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def can_dump(value: Any) -> bool:
    try:
        dump({"value": value})
    except yaml.YAMLError:
        return False
    return True
