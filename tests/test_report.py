"""The report: its statistics, what it groups, and that the page stands alone."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.stats

import qfleet
from probes import plan_for
from qfleet.results import curves, scores
from qfleet.results.groups import group_by_method
from qfleet.results.history import read_histories
from qfleet.results.report import write_report
from qfleet.run import Run
from qfleet_core.errors import QfleetError
from qfleet_core.settings import config_file


def make_run(path, points=((100, 1.0), (200, 3.0)), status=(), records=(), **settings):
    """`points` are steps with their training score."""
    run = Run(path)
    path.mkdir(parents=True)
    run.write_about(versions={"torch": "9.8.7"})
    settings = {"env": "CartPole-v1", "preset": "vector", "lr": 0.001, "seed": 0} | settings
    (path / "config.yaml").write_text(config_file.dump(settings))
    run.write_status({"state": "finished", "wall_seconds": 4.0, "steps": 200} | dict(status))
    records = [
        *({"steps": x, "wall_seconds": x / 50, "train_score": y} for x, y in points),
        *records,
    ]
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


def evaluations(*points):
    return [
        {"kind": "eval", "steps": x, "wall_seconds": x / 50, "updates": x // 10, "eval_score": y}
        for x, y in points
    ]


@pytest.mark.parametrize("other", [[(300, 7.0), (400, 9.0)], []])
def test_seeds_that_do_not_overlap_have_no_mean(tmp_path, other):
    runs = [
        make_run(tmp_path / "a", (), records=evaluations((100, 1.0), (200, 2.0))),
        make_run(tmp_path / "b", (), records=evaluations(*other)),
    ]
    svg = page_of(runs, tmp_path).find(".//svg")
    assert texts(svg, "g/g[@class='seed']/title") == ["a", "b"][: 1 + bool(other)]
    assert not svg.findall("g/g[@class='main']") + svg.findall("g/polygon")


def test_a_mean_does_not_bridge_what_one_run_alone_reaches():
    lines = [np.array([[a, y], [b, y]]) for a, b, y in ((0, 10, 0.0), (5, 30, 2), (20, 30, 8))]
    pieces = [piece[:, :2].tolist() for piece in curves.unbroken_bands(lines)]
    assert pieces == [[[5, 1], [10, 1]], [[20, 5], [30, 5]]]


def test_each_line_bears_the_number_of_its_run(tmp_path):
    runs = [make_run(tmp_path / name, lr=lr) for name, lr in (("a", 1), ("b", 2), ("c", 1))]
    page = page_of(runs, tmp_path)
    listed = {
        texts(row, "td")[0]: row.find(".//*[@data-number]").get("data-number")
        for row in page.findall("section/div/table/tr")[1:]
    }
    badges = page.find(".//svg").findall("g[@class='badge']")
    assert {b.findtext("title"): b.findtext("text") for b in badges} == listed
    assert listed == {"a": "1", "c": "2", "b": "3"}
    assert len({badge.get("transform") for badge in badges}) == 3  # though the lines coincide


def test_rates_leave_out_the_time_in_which_nothing_was_done(tmp_path):
    keys = ("wall_seconds", "steps", "steps_per_second", "updates", "updates_per_second")
    figures = [
        (60, 8, 0, 0, 0),  # after a wait for nodes
        (61, 4008, 4000, 0, 0),
        (64, 19_008, 5000, 300, 100),
        (65, 19_008, 3000, 300, 60),  # the final evaluation
        (90, 19_008, 0, 300, 0),
        (120, 19_008, 0, 300, 0),  # the start of a resume
        (121, 23_758, 4750, 400, 100),
    ]
    records = [dict(zip(keys, each, strict=True)) for each in figures]
    run = make_run(tmp_path / "run", (), records[-1], records)
    assert rows(page_of([run], tmp_path))["run"][5:7] == ["4,750", "100"]


@pytest.mark.parametrize(
    ("status", "stale"),
    [({"updates": 41_500}, True), ({"updates": 27_500}, False), ({"solved": True}, False)],
)
def test_a_score_of_older_weights_says_so(tmp_path, status, stale):
    status = {"eval_score": 14.6, "steps": 415_000, "updates": 30_000} | status
    records = evaluations((1000, -21.0), (275_000, 14.6))
    table = rows(page_of([make_run(tmp_path / "run", (), status, records, env="pong")], tmp_path))
    note = "from step 275,000, not the final weights"
    assert table["run"][-1] == "14.6" + note * stale
    assert table["pong"][-1] == "100.0% (1 run)" + f"run: {note}" * stale
    assert ("not of final weights" in table["Interquartile mean"][-1]) == stale


def groups_of(runs):
    return [[run.name for run in group.runs] for group in group_by_method(read_histories(runs))]


def planned(path, env="CartPole-v1", **settings):
    return make_run(path, **plan_for(env, **settings).stored)


def test_a_budget_does_not_split_a_group_and_a_chosen_schedule_does(tmp_path):
    asked = {
        "short": {"steps": 3000},
        "chosen": {"steps": 3000, "epsilon_steps": 4000},
        "middle": {"steps": 8000},
        "long": {"steps": 100_000},
        "timed": {"time": 60},
        "goal": {"until_score": 400},
        "chosen-longer": {"steps": 9000, "epsilon_steps": 4000},
        "warm": {"steps": 3000, "warmup": 1000},
        "unfitted": {"steps": 3000, "preset": "vector"},
    }
    runs = [planned(tmp_path / name, **settings) for name, settings in asked.items()]
    assert groups_of(runs) == [
        ["short", "middle", "long", "timed", "goal"],
        ["chosen", "chosen-longer"],
        ["warm"],
        ["unfitted"],
    ]
    assert texts(page_of(runs, tmp_path), ".//li")[:2] == [
        "warmup=(set by the budget), epsilon_steps=(set by the budget) (5 runs)",
        "warmup=(set by the budget), epsilon_steps=4000 (2 runs)",
    ]


def test_a_label_leaves_out_what_the_budget_set_in_every_run(tmp_path):
    runs = [planned(tmp_path / str(n), steps=n, lr=lr) for n, lr in ((3000, 0.1), (8000, 0.2))]
    assert texts(page_of(runs, tmp_path), ".//li") == ["lr=0.1 (1 run)", "lr=0.2 (1 run)"]


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "pong"},
        {"capacity": 700},
        {"preset": "vector"},
        {"epsilon_steps": 1500},
        {"replay": "off"},
    ],
)
def test_runs_that_differ_only_in_steps_are_one_group(tmp_path, settings):
    runs = [planned(tmp_path / str(n), steps=n, **settings) for n in (3000, 8000, 90_000)]
    assert groups_of(runs) == [["3000", "8000", "90000"]]


def test_a_stored_run_keeps_its_group_when_it_gets_a_new_budget(tmp_path):
    stored = Path(__file__).parent / "fixtures" / "format-1" / "taxi"
    runs = [Run(shutil.copytree(stored, tmp_path / name)) for name in ("stored", "resumed")]
    qfleet.resume(runs[1], steps=320, progress=False)
    longer = runs[0].settings() | {"steps": 1000, "warmup": 200, "epsilon_steps": 500}
    runs += [make_run(tmp_path / "longer", **longer)]
    runs += [make_run(tmp_path / "chosen", **longer | {"epsilon_steps": 128})]
    assert groups_of(runs) == [["stored", "resumed", "longer"], ["chosen"]]


def test_a_group_that_lacks_a_setting_has_a_label(tmp_path):
    runs = [make_run(tmp_path / "a"), make_run(tmp_path / "b", tau=0.1)]
    assert texts(page_of(runs, tmp_path), ".//li") == ["no tau (1 run)", "tau=0.1 (1 run)"]


MEASURE = """<script>
const page = document.querySelector("iframe");
page.onload = () => {
  const all = query => [...page.contentDocument.querySelectorAll(query)];
  all("details").forEach(details => details.open = true);
  const size = e => parseFloat(getComputedStyle(e).fontSize) * (e.getCTM?.().a ?? 1);
  const boxes = all("td, p, li, svg text").map(e => e.getBoundingClientRect());
  document.title = JSON.stringify([
    Math.min(...all("td, small, svg text").map(size)),
    Math.min(...boxes.map(box => box.left)),
    Math.max(...boxes.map(box => box.right)),
  ]);
};
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_on_a_phone_everything_is_legible_and_on_the_screen(tmp_path):
    status, records = {"eval_score": 14.6, "updates": 99}, evaluations((100, -0.00025), (200, 1e-4))
    runs = [
        make_run(tmp_path / f"{'long_name_' * 6}{i}", (), status, records, env="pong", lr=i % 2)
        for i in range(4)
    ]
    write_report(runs, tmp_path / "report.html")
    # A headless window cannot be that narrow.
    report = html.escape((tmp_path / "report.html").read_text())
    (tmp_path / "phone.html").write_text(
        f'<iframe width="390" srcdoc="{report}"></iframe>{MEASURE}'
    )
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync hide-scrollbars dump-dom"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "phone.html").as_uri()]
    dom = subprocess.check_output(command, text=True, timeout=120)
    smallest_type, left, right = json.loads(re.search(r"<title>(\[.*?])</title>", dom)[1])
    assert smallest_type >= 12
    assert 0 <= left < right <= 390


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
