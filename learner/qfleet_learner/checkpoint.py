"""A checkpoint is one safetensors file, with its facts as JSON in the header. No pickle."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from qfleet_core.errors import QfleetError
from qfleet_core.files import write_atomically
from qfleet_core.roles import AVERAGE, Weights, under

FORMAT = 1
_ONLINE = "online."


class DamagedCheckpoint(QfleetError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]  # at least `updates`

    @staticmethod
    def of(weights: Weights) -> Checkpoint:
        """Enough to play from, but not to train on."""
        arrays = {_ONLINE + name: array for name, array in weights.arrays.items()}
        return Checkpoint(arrays, {"updates": weights.version})

    @property
    def updates(self) -> int:
        return int(self.facts["updates"])

    def weights(self) -> Weights:
        """Those of the policy."""
        return Weights(self.updates, under(AVERAGE, self.arrays) or under(_ONLINE, self.arrays))

    def noting(self, **facts: Any) -> Checkpoint:
        return Checkpoint(self.arrays, facts | self.facts)

    def write(self, path: Path) -> None:
        arrays = {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        facts = json.dumps(self.facts)
        header = {"format": str(FORMAT), "facts": facts, "crc32": _checksum(arrays, facts)}
        write_atomically(path, safetensors.numpy.save(arrays, header))

    @staticmethod
    def read(path: Path) -> Checkpoint:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header, names = file.metadata(), file.keys()
                arrays = {name: file.get_tensor(name) for name in names}
            if int(header["format"]) > FORMAT:
                raise QfleetError(f"{path} is in format {header['format']}. Upgrade qfleet.")
            if _checksum(arrays, header["facts"]) != header["crc32"]:
                raise ValueError("it does not match its checksum")
            return Checkpoint(arrays, json.loads(header["facts"]))
        except (safetensors.SafetensorError, OSError, ValueError, TypeError, KeyError) as error:
            raise DamagedCheckpoint(f"The checkpoint {path} is damaged: {error}.") from error


def _checksum(arrays: dict[str, np.ndarray], facts: str) -> str:
    checksum = zlib.crc32(facts.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).data, checksum)
    return str(checksum)
