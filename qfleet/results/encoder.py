"""From frames to the bytes of an MP4 or a GIF. Frames stream through, so any length fits."""

import contextlib
import itertools
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import imageio_ffmpeg
from PIL import Image

from qfleet_core.errors import QfleetError

_MAX_FPS = 50  # browsers slow a faster GIF down
# The first pass takes the frames. A GIF's palette needs to see them all before it is used.
_PASSES = {
    ".mp4": ["-c:v libx264 -preset veryfast -crf 20 -pix_fmt yuv420p -movflags +faststart out.mp4"],
    ".gif": [
        "-c:v libx264rgb -preset ultrafast -qp 0 lossless.mkv",
        "-i lossless.mkv -vf palettegen -update 1 palette.png",
        "-i lossless.mkv -i palette.png -lavfi paletteuse=dither=none out.gif",
    ],
}
SUFFIXES = tuple(_PASSES)


def encode(frames: Iterator[Image.Image], fps: float, suffix: str) -> bytes:
    first = next(frames)
    source = f"-f rawvideo -pix_fmt rgb24 -s {first.width}x{first.height} -r {min(fps, _MAX_FPS)}"
    first_pass, *later_passes = _PASSES[suffix]
    # ffmpeg sees only our own file names: it would take `a:b.mp4` for a protocol.
    with tempfile.TemporaryDirectory() as folder:
        _ffmpeg(f"{source} -i - {first_pass}", folder, itertools.chain([first], frames))
        for arguments in later_passes:
            _ffmpeg(arguments, folder)
        return Path(folder, f"out{suffix}").read_bytes()


def _ffmpeg(arguments: str, folder: str, frames: Iterable[Image.Image] = ()) -> None:
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *arguments.split()]
    log = Path(folder, "log")
    with (
        log.open("wb") as errors,
        contextlib.suppress(BrokenPipeError),  # its log says why
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=errors, cwd=folder) as process,
    ):
        assert process.stdin
        for frame in frames:
            process.stdin.write(frame.tobytes())
    if process.wait():
        reason = log.read_text(errors="replace").strip().partition("\n")[0]
        raise QfleetError(f"ffmpeg failed: {reason or f'exit status {process.returncode}'}")
