"""The report: its statistics, what it groups, and that the page stands alone."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.stats

import qfleet
from qfleet.planning import config_file
from qfleet.results import curves, scores
from qfleet.results.report import write_report
from qfleet.run import Run
from qfleet_core.errors import QfleetError


def make_run(path, points=((100, 1.0), (200, 3.0)), status=(), **settings):
    """`points` are steps with their training score."""
    run = Run(path)
    path.mkdir(parents=True)
    run.write_about(versions={"torch": "9.8.7"})
    settings = {"env": "CartPole-v1", "preset": "vector", "lr": 0.001, "seed": 0} | settings
    (path / "config.yaml").write_text(config_file.dump(settings))
    run.write_status({"state": "finished", "wall_seconds": 4.0, "steps": 200} | dict(status))
    records = [{"steps": x, "wall_seconds": x / 50, "train_score": y} for x, y in points]
    (path / "metrics.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return run


def page_of(runs, folder):
    write_report(runs, folder / "report.html")
    text = (folder / "report.html").read_text()
    return ElementTree.fromstring(text[text.index("<body>") : text.index("</html>")])


def texts(page, path):
    return ["".join(element.itertext()) for element in page.iterfind(path)]


def rows(page):
    return {texts(row, "*")[0]: texts(row, "*")[1:] for row in page.iter("tr")}


def heights(svg, shape):
    """A shape's values, read off the chart's own axis as a reader would."""
    marks = sorted((float(t.get("y")), float(t.text)) for t in svg.iterfind("text[@class='y']"))
    pixels = [float(point.split(",")[1]) for point in svg.find(shape).get("points").split()]
    return np.interp(pixels, *zip(*marks, strict=True))


def test_a_real_run_that_was_resumed(tmp_path):
    quiet = {"in_process": True, "progress": False}
    run = qfleet.train(
        "CartPole-v1", steps=300, seed=0, eval_share=0, out=tmp_path / "run", **quiet
    )
    qfleet.resume(run, steps=600, eval_share=0.1, **quiet)
    page = page_of([run], tmp_path)
    status, table = run.status(), rows(page)
    assert table["run"][3] == f"{status['steps']:,}"
    assert table["numpy"] == [np.__version__]
    assert table["gamma"] == ["0.99"]
    charts = {svg.get("aria-label"): svg for svg in page.iter("svg")}
    assert len(charts) == 8
    for label, key in (("Training score", "train_score"), ("Evaluation score", "eval_score")):
        drawn = heights(charts[f"{label} against wall-clock time (seconds)"], ".//polyline")
        assert drawn[-1] == pytest.approx(status[key], rel=0.02)


def test_seeds_form_a_band_and_other_settings_a_group(tmp_path):
    runs = [
        make_run(tmp_path / "a", [(100, 0.0), (200, 10.0)], seed=1, actors=1, steps=200),
        make_run(tmp_path / "b", [(100, 2.0), (200, 30.0)], seed=2, actors=8, steps=900),
        make_run(tmp_path / "c", lr=0.01),
    ]
    page = page_of([*runs, runs[0]], tmp_path)
    assert texts(page, ".//li") == ["lr=0.001 (2 runs)", "lr=0.01 (1 run)"]
    svg = page.find(".//svg")
    assert heights(svg, "g/g[@class='main']/polyline") == pytest.approx([1, 20], abs=0.05)
    assert heights(svg, "g/polygon") == pytest.approx([0, 10, 30, 2], abs=0.05)
    assert len(svg.findall("g/polygon")) == 1


def test_presets_are_labelled_by_name(tmp_path):
    runs = [
        make_run(tmp_path / name, preset=name, lr=i, gamma=i, n_step=i)
        for i, name in enumerate(("apex", "nature"))
    ]
    labels = texts(page_of(runs, tmp_path), ".//li")
    assert labels == ["preset=apex, … (1 run)", "preset=nature, … (1 run)"]


def test_the_band_covers_what_most_runs_reach():
    lines = [np.array([[0.0, y], [end, y]]) for y, end in ((0, 10), (3, 50), (9, 99))]
    assert curves.band(lines)[:, :2].tolist() == [[0, 4], [10, 4], [50, 6]]


def test_the_interval_is_that_of_the_mean():
    values = np.random.default_rng(1).normal(5, 2, 100)
    expected = scipy.stats.norm.interval(0.95, values.mean(), scipy.stats.sem(values))
    assert scores.confidence_interval(values) == pytest.approx(expected, abs=0.03)


def test_the_interquartile_mean():
    games = np.random.default_rng(0).exponential(size=(8, 3))
    expected = scipy.stats.trim_mean(games, 0.25, axis=None)
    assert scores.interquartile_mean(list(games)) == pytest.approx(expected)
    assert scores.interquartile_mean([[0] * 9, [1], [2], [1000]]) == pytest.approx(1.5)


def test_human_normalised_scores(tmp_path):
    results = [
        ("pong", {"eval_score": 14.6, "train_score": -21}),
        ("PongNoFrameskip-v4", {"eval_score": 14.6}),
        ("breakout", {"eval_score": None, "train_score": 16.1}),
        ("Freeway", {"eval_score": 0}),
        ("boxing", {"eval_score": 96.1}),
        ("tetris", {"eval_score": 5}),  # no human score is known
        ("alien", {}),
    ]
    runs = [make_run(tmp_path / env, env=env, status=status) for env, status in results]
    table = rows(page_of(runs, tmp_path).find("div/table"))
    assert {game: cells[-1] for game, cells in table.items()} == {
        "game": "preset=vector",
        "boxing": "800.0% (1 run)",
        "breakout": "50.0% (1 run)",
        "freeway": "0.0% (1 run)",
        "pong": "100.0% (2 runs)",
        "Interquartile mean": "75.0% (4 games)",
    }
    assert len(scores.baselines()) == 57


def test_names_stay_text(tmp_path):
    name = '<img src=x onerror="f()">&amp;'
    failed = {"state": "failed", "reason": f"Traceback\n  ...\nValueError: {name}"}
    runs = [
        make_run(tmp_path / name, env=name, network=name, status=failed),
        make_run(tmp_path / "other", env=name, network="mlp"),
    ]
    page = page_of(runs, tmp_path)
    assert texts(page, ".//h2") == [name]
    assert f"{name}: ValueError: {name}" in texts(page, ".//p")
    assert f"network={name} (1 run)" in texts(page, ".//li")
    text = (tmp_path / "report.html").read_text()
    assert not [word for word in ("<img", "<script", "<link", "http", "url(") if word in text]


def test_runs_that_are_live_killed_or_empty(tmp_path):
    live, killed = (make_run(tmp_path / n, status={"state": "running"}) for n in ("live", "killed"))
    with (live.path / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 300, "train_score": NaN}\n7\n{"steps": 4')
    empty = make_run(tmp_path / "empty", points=(), env="Acrobot-v1")
    (empty.path / "status.json").unlink()
    with live.claim():
        page = page_of([live, killed, empty], tmp_path)
    states = [rows(page)[name][1] for name in ("live", "killed", "empty")]
    assert states == ["running", "failed", "unknown"]
    assert heights(page.find(".//svg"), ".//polyline") == pytest.approx([1, 3], abs=0.01)
    assert "Nothing has been measured yet." in texts(page, ".//p")


@pytest.mark.parametrize("value", [0.0, -21.0, 1e-9, 1e30])
def test_a_flat_curve_gets_an_axis(tmp_path, value):
    svg = page_of([make_run(tmp_path / "run", [(1, value)])], tmp_path).find(".//svg")
    assert heights(svg, ".//polyline") == pytest.approx([value], rel=0.01, abs=1e-11)


def test_a_long_run_is_thinned_and_keeps_its_shape(tmp_path):
    run = make_run(tmp_path / "run", [(i, abs(i - 25_000) / 250) for i in range(50_000)])
    drawn = heights(page_of([run], tmp_path).find(".//svg"), ".//polyline")
    assert drawn == pytest.approx(abs(np.linspace(-99.5, 99.5, curves.MAX_POINTS)), abs=0.1)
    assert (tmp_path / "report.html").stat().st_size < 30_000


def test_steps_that_go_back_after_a_kill_are_put_in_order():
    records = [{"x": x, "y": y} for x, y in ((1, 1), (3, 2), (2, 5), (3, 4))]
    assert curves.curve(records, "x", "y").tolist() == [[1, 1], [2, 5], [3, 3]]


def test_bad_input_spoils_nothing(tmp_path):
    run, out = make_run(tmp_path / "run"), tmp_path / "old.html"
    out.write_text("old")
    for runs, path, message in (
        ([run, Run(tmp_path)], out, "holds no run"),
        ([run], run.path / "config.yaml", "must end in .html"),
        ([run], tmp_path / "missing" / "new.html", "no folder"),
    ):
        with pytest.raises(QfleetError, match=message):
            write_report(runs, path)
    assert out.read_text() == "old"
    assert run.settings()["env"] == "CartPole-v1"


def test_it_needs_neither_torch_nor_ray(tmp_path):
    run = make_run(tmp_path / "run", env="pong", status={"eval_score": 14.6})
    code = (
        "import sys; sys.modules.update(torch=None, ray=None, matplotlib=None);"
        "from qfleet.cli import main; sys.exit(main())"
    )
    subprocess.run([sys.executable, "-c", code, "report", run], cwd=tmp_path, check=True)
    assert "100.0%" in (tmp_path / "report.html").read_text()
