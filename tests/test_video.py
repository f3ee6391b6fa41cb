"""Videos, read back frame by frame."""

from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image, ImageSequence

import qfleet
from probes import Constant, Cue
from qfleet.results import encoder, panel
from qfleet.results.video import write_video
from qfleet_core.errors import QfleetError


class Painter(Constant):
    """Its picture, of odd sides, gets redder with each step."""

    breaks_at = None

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        if self.t == self.breaks_at:
            raise ZeroDivisionError("the user's own bug")
        return np.full((33, 47, 3), (40 * self.t, 0, 200), np.uint8)


def policy_of(env, folder, **settings):
    quiet = {"in_process": True, "progress": False, "eval_share": 0}
    run = qfleet.train(env, steps=16, warmup=1000, seed=0, out=folder / "run", **quiet, **settings)
    return qfleet.load_policy(run, env=env)


@pytest.fixture(scope="module")
def painter(tmp_path_factory):
    return policy_of(Painter, tmp_path_factory.mktemp("painter"))


def film(policy, path, **changes):
    write_video(policy, policy.config.replace(**changes), path)
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            return np.array([frame.convert("RGB") for frame in ImageSequence.Iterator(gif)], int)
    facts, *frames = imageio_ffmpeg.read_frames(str(path.absolute()))
    shape = (len(frames), *facts["size"][::-1], 3)
    return np.frombuffer(b"".join(frames), np.uint8).reshape(shape).astype(int)


def bars(frame):
    """Each bar's colour and length, from the top down."""
    found, previous = [], None
    for row in np.asarray(frame)[:, -panel.WIDTH + 118 : -60]:
        colour = tuple(row[0])
        if colour in (panel.BAR, panel.GREEDY) and colour != previous:
            found.append((colour, int((row == colour).all(1).sum())))
        previous = colour
    return found


@pytest.mark.parametrize("name", ["-x.mp4", "a:b.mp4", "%d; b.gif"])
def test_each_step_is_a_frame_in_a_file_of_any_name(painter, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    frames = film(painter, Path(name))
    assert [path.name for path in tmp_path.iterdir()] == [name]
    expected = np.array([(40 * t, 0, 200) for t in range(6)])
    assert frames[:, 200, 200] == pytest.approx(expected, abs=6)


def test_the_bars_are_the_policys(painter, tmp_path):
    colours = [colour for colour, _ in bars(film(painter, tmp_path / "v.gif")[0])]
    greedy = painter.act(np.ones(1))
    assert colours == [panel.GREEDY if action == greedy else panel.BAR for action in range(2)]


def test_a_bar_falls_short_by_its_gap_to_the_best():
    picture = np.zeros((8, 8, 3), np.uint8)
    frame = panel.Panel(list("abc"), picture).frame(picture, np.array([-7.2, -7.0, -7.1]), 0, 0)
    colours, (worst, best, middle) = zip(*bars(frame), strict=True)
    assert colours == (panel.BAR, panel.GREEDY, panel.BAR)
    assert best > worst + 100 and middle == pytest.approx((best + worst) / 2, abs=1)


def test_of_many_actions_the_best_are_shown():
    picture, q = np.zeros((8, 8, 3), np.uint8), np.arange(1000.0)
    shown = bars(panel.Panel(list(map(str, q)), picture).frame(picture, q, 0, 0))
    assert len(shown) == 18 and shown[-1][0] == panel.GREEDY


def test_atari_is_in_colour_with_named_actions(tmp_path, monkeypatch):
    names = []
    monkeypatch.setattr(
        "qfleet.results.video.Panel", lambda n, p: names.extend(n) or panel.Panel(n, p)
    )
    frames = film(policy_of("pong", tmp_path), tmp_path / "v.mp4", eval_max_steps=12)
    assert frames.shape == (13, 420, 320 + panel.WIDTH, 3)
    assert frames[-1, 120, 100] == pytest.approx([144, 72, 17], abs=6)  # Pong's brown
    assert names == ["NOOP", "FIRE", "RIGHT", "LEFT", "RIGHTFIRE", "LEFTFIRE"]


def test_cartpole_needs_no_display(tmp_path, monkeypatch, capfd):
    for variable in ("DISPLAY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(variable, raising=False)
    frames = film(policy_of("CartPole-v1", tmp_path), tmp_path / "v.mp4", eval_max_steps=3)
    assert len(frames) == 4
    assert frames[0, 230, 300:330].min(0) == pytest.approx([202, 152, 101], abs=25)  # the pole
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("space", "observation", "colour"),
    [
        (spaces.Box(0, 255, (12, 12, 3), np.uint8), np.uint8([250, 120, 0]), (250, 120, 0)),
        (spaces.Box(0, 1, (2, 12, 12)), np.float32([[[1]], [[0.4]]]), (102, 102, 102)),
    ],
)
def test_observations_stand_in_for_a_picture(tmp_path, space, observation, colour):
    cues = [np.broadcast_to(observation, space.shape)] * 3
    frames = film(policy_of(lambda: Cue(space, cues), tmp_path), tmp_path / "v.gif")
    assert frames[0, 200, 200] == pytest.approx(colour, abs=2)


def test_a_failure_spoils_nothing(painter, tmp_path, monkeypatch):
    blind = policy_of(Constant, tmp_path)
    old = tmp_path / "old.mp4"
    old.write_bytes(b"old")
    with pytest.raises(QfleetError, match="render_mode"):
        film(blind, old)
    with pytest.raises(QfleetError, match=r"must end in \.mp4 or \.gif"):
        film(painter, tmp_path / "v.avi")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Painter, "breaks_at", 3)
        film(painter, old)
    monkeypatch.setitem(encoder._PASSES, ".mp4", ["-c:v absent out.mp4"])
    with pytest.raises(QfleetError, match=r"ffmpeg failed: .*absent"):
        film(painter, old)
    assert old.read_bytes() == b"old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["old.mp4", "run"]
