"""The report: its statistics, what it groups, and that the page stands alone."""

import csv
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
from qfleet.results import curves, scores, stats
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
    """By the first cell, without a run's number."""
    cells = (texts(row, "*") for row in page.iter("tr"))
    return {re.sub(r"^\d+ ", "", first): rest for first, *rest in cells}


def labels(page):
    return texts(page, ".//li/b")


def notes(page):
    return texts(page, "p[@class='note']")


def json_of(runs, folder):
    write_report(runs, folder / "report.json")
    return json.loads((folder / "report.json").read_text())


def csv_of(runs, folder):
    write_report(runs, folder / "report.csv")
    with (folder / "report.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def seeds(folder, name, finals, status=(), **settings):
    """A finished run for each final score."""
    statuses = [{"eval_score": score, "eval_at_updates": 0} | dict(status) for score in finals]
    return [
        make_run(folder / f"{name}-{seed}", status=its, seed=seed, **settings)
        for seed, its in enumerate(statuses, 1)
    ]


def sweep(folder, **manifest):
    (folder / "sweep.json").write_text(json.dumps({"format": 1} | manifest))
    return [Run(folder)]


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
    assert labels(page) == ["lr=0.001 (2 runs)", "lr=0.01 (1 run)"]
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
    cells = texts(page, "section/details[1]/div/table/tr/td[1]")
    listed = dict(cell.split()[::-1] for cell in cells)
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
    page = page_of([make_run(tmp_path / "run", (), status, records)], tmp_path)
    assert rows(page)["run"][-1] == "14.6" + "from step 275,000, not the final weights" * stale
    assert notes(page) == ["Scored before the final weights: 1 run (run)."] * stale


def groups_of(runs):
    histories, _ = read_histories(runs)
    return [[run.name for run in group.runs] for group in group_by_method(histories)]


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
    fitted = ("gamma_steps", "warmup", "epsilon_steps")
    assert labels(page_of(runs, tmp_path))[:2] == [
        ", ".join(f"{key}=(set by the budget)" for key in fitted) + " (5 runs)",
        "gamma_steps=(set by the budget), warmup=(set by the budget), epsilon_steps=4000 (2 runs)",
    ]


def test_a_label_leaves_out_what_the_budget_set_in_every_run(tmp_path):
    runs = [planned(tmp_path / str(n), steps=n, lr=lr) for n, lr in ((3000, 0.1), (8000, 0.2))]
    assert labels(page_of(runs, tmp_path)) == ["lr=0.1 (1 run)", "lr=0.2 (1 run)"]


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
    arguments = [{}, {"gravity": 5}, {"gravity": ""}]
    runs = [make_run(tmp_path / str(i), env_args={"g": 1} | a) for i, a in enumerate(arguments)]
    page = page_of(runs, tmp_path)
    assert labels(page) == [
        "no env_args.gravity (1 run)",
        "env_args.gravity=5 (1 run)",
        'env_args.gravity="" (1 run)',
    ]
    for name in ("td", "th", "summary", "figcaption", "text", "title", "*[@class='number']"):
        assert all(text.strip() for text in texts(page, f".//{name}"))


def test_a_setting_that_is_newer_than_a_run_does_not_set_it_apart(tmp_path):
    runs = [make_run(tmp_path / "old"), make_run(tmp_path / "new", hidden=[128, 128], noise=0.0)]
    assert groups_of(runs) == [["old", "new"]]


def test_a_presets_exception_for_one_game_does_not_split_a_group(tmp_path):
    runs = [
        make_run(tmp_path / name, env=game, preset="dqn2013", frame_skip=skip)
        for name, game, skip in (("a", "pong", 4), ("b", "space_invaders", 3), ("c", "pong", 3))
    ]
    assert groups_of(runs) == [["a", "b"], ["c"]]


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize(("key", "values"), [("actors", (16, 2)), ("steps", (10_000, 3000))])
def test_what_a_sweep_varies_is_never_taken_for_a_seed(tmp_path, key, values, listed):
    for value in values:
        fitted = {"warmup": min(1000, value // 5), "epsilon_steps": value // 2}
        settings = {key: value} | (fitted if key == "steps" else {})
        seeds(tmp_path, value, [value, value + 2], **settings)
    found = json_of(sweep(tmp_path, vary=[key] * listed), tmp_path)["scores"]
    assert [(row["group"], row["runs"], row["mean"]) for row in found] == [
        (f"{key}={value}", 2, value + 1) for value in sorted(values)
    ]


def test_a_sweep_that_is_under_way(tmp_path):
    seeds(tmp_path, "a", [1, 3], lr=0.1)
    seeds(tmp_path, "b", [7], {"state": "stopped"}, lr=0.2)
    seeds(tmp_path, "c", [None], {"state": "failed", "reason": "Boom."}, lr=0.1, env="Acrobot-v1")
    (damaged,) = seeds(tmp_path, "d", [9])
    (damaged.path / "config.yaml").write_text("{")
    (tmp_path / "e-1").mkdir()
    folders = sweep(tmp_path, vary=["lr"], runs={"a-1": {}, "e-1": {}, "f-1": {}})
    report = json_of([*folders, Run(tmp_path / "a-1")], tmp_path)
    keys = ("env", "group", "runs", "mean", "unfinished")
    assert [tuple(map(row.get, keys)) for row in report["scores"]] == [
        ("Acrobot-v1", "lr=0.1", 0, None, 0),
        ("CartPole-v1", "lr=0.1", 2, 2, 0),
        ("CartPole-v1", "lr=0.2", 1, 7, 1),
    ]
    assert report["notes"][0].startswith("d-1 is left out.")
    assert report["notes"][1:] == [
        f"Not started: 2 runs of the sweep {tmp_path.name}.",
        "In CartPole-v1, the seeds are too few to tell “lr=0.1” and “lr=0.2” apart.",
        "Left out for lack of a score: 1 run (c-1).",
        "Counted though unfinished: 1 run (b-1).",
    ]
    assert notes(page_of(folders, tmp_path)) == report["notes"]


def test_the_table_of_final_scores(tmp_path):
    finals = {0.1: [480, 500, 460], 0.2: [470, 300, 490], 0.3: [20, 30, 10], 0.4: [5]}
    runs = [run for lr, its in finals.items() for run in seeds(tmp_path, lr, its, lr=lr)]
    table = csv_of(runs, tmp_path)
    for row, its in zip(table[:3], finals.values(), strict=False):
        interval = scipy.stats.t.interval(0.95, 2, np.mean(its), scipy.stats.sem(its))
        assert [float(row["low"]), float(row["high"])] == pytest.approx(interval, abs=0.01)
    assert [table[3][key] for key in ("runs", "mean", "low", "high")] == ["1", "5.0", "", ""]
    assert [row["level_with_best"] for row in table] == ["True", "True", "False", "True"]
    page = page_of(runs, tmp_path)
    assert texts(page, "div/table/tr[2]/td")[1:5] == ["lr=0.1", "3", "480", "430.3 to 529.7"]
    assert texts(page, "div/table/tr/td/b") == ["480", "420", "5"]
    assert notes(page)[0].endswith("tell the best, “lr=0.1”, from “lr=0.2” and “lr=0.4”.")


@pytest.mark.parametrize(
    ("other", "note"),
    [
        ({"steps": 900}, "In pong, the runs differ in budget: steps is 200 or 900."),
        ({"protocol": "classic"}, "differ in protocol: protocol is sticky or classic."),
        ({"env": "boxing", "time": 60}, "games, the runs differ in budget: time is 60 or unset."),
        ({"env": "boxing", "lr": 1}, "The groups have played different games"),
        ({"lr": 1, "eval_max_steps": 99}, "evaluation episodes end before 108,000 frames"),
        ({"actors": 2}, "“preset=vector” repeats a seed"),
    ],
)
def test_runs_that_do_not_compare_get_a_note(tmp_path, other, note):
    usual = {"env": "pong", "protocol": "sticky", "steps": 200, "eval_max_steps": 27_000}
    runs = seeds(tmp_path, "a", [1, 2], **usual)
    assert write_report(runs, tmp_path / "report.csv") == []
    runs += seeds(tmp_path, "b", [1, 2], **usual | other)
    assert note in csv_of(runs, tmp_path)[0]["notes"]


def test_numbers_from_info_and_symptoms(tmp_path):
    names = ["<is_success>", *(f"cost {i}/sum" for i in range(63))]
    symptom = "The Q-values have not moved."
    runs = [make_run(tmp_path / "old", seed=9)]
    for seed, rate in enumerate((0.2, 0.6)):
        info = dict.fromkeys(names, rate)
        status = {"train_info": info, "eval_info": {names[0]: 1.0}, "symptoms": [symptom]}
        records = [
            {"kind": "train", "steps": 100, "info": dict.fromkeys(names, 0.0)},
            {"kind": "eval", "steps": 150, "info": {names[0]: 1.0}},
            {"kind": "train", "steps": 200, "info": info},
        ]
        runs.append(make_run(tmp_path / str(seed), status=status, records=records, seed=seed))
    page = page_of(runs, tmp_path)
    assert rows(page)[names[0]] == ["preset=vector", "0.4", "1"]
    assert rows(page)[names[-1]] == ["preset=vector", "0.4", "-"]
    charts = page.findall("section/details//svg")
    assert len(charts) == 5
    assert charts[0].get("aria-label") == "<is_success>, in training against steps"
    assert heights(charts[0], "g/g[@class='main']/polyline") == pytest.approx([0, 0.4], abs=0.01)
    assert f"0, 1: {symptom}" in texts(page, ".//p")
    (row,) = csv_of(runs, tmp_path)
    assert (row["train_info.<is_success>"], row["symptoms"]) == ("0.4", symptom)
    each_run = json_of(runs, tmp_path)["scores"][0]["each_run"]
    assert [run["train_info"].get(names[1]) for run in each_run] == [None, 0.2, 0.6]


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@SUM(A1)", " =1", "\t=1"])
def test_text_stays_text_in_a_spreadsheet(tmp_path, text):
    status = {"symptoms": [text], "train_info": {text: -1}}
    (row,) = csv_of(seeds(tmp_path, "a", [-3, -5], status, env=text), tmp_path)
    assert (row["env"], row["symptoms"]) == (f"'{text}", f"'{text}")
    assert (row["mean"], row[f"train_info.{text}"]) == ("-4.0", "-1.0")


def test_many_environments_get_small_charts_and_many_groups_the_best_lines(tmp_path):
    runs = [run for env in "abc" for run in seeds(tmp_path, env, [1, 2], env=env, lr=9)]
    runs += [run for lr in range(1, 11) for run in seeds(tmp_path, lr, [lr, lr], env="d", lr=lr)]
    page = page_of(runs, tmp_path)
    assert texts(page, "details/summary") == ["a", "b", "c", "d"]
    assert not page.findall("details[@open]")
    overview = page.findall("section/details[@open]//svg")
    assert [len(svg.findall("g/polygon")) for svg in overview] == [1, 1, 1, 8]
    assert not page.findall(".//g[@class='seed']")
    assert labels(page.findall("details")[-1]) == [f"lr={lr} (2 runs)" for lr in range(3, 11)]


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
    name, records = "long_name_" * 6, evaluations((100, -0.00025), (200, 1e-4))
    status = {"eval_score": 14.6, "updates": 99, "train_info": {name: 1}, "symptoms": [name]}
    runs = [
        make_run(tmp_path / f"{name}{i}", (), status, records, env=env, protocol="sticky", lr=i % 2)
        for i, env in enumerate(["pong"] * 4 + ["alien", "boxing", name])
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
    assert labels(page_of(runs, tmp_path)) == ["preset=apex, … (1 run)", "preset=nature, … (1 run)"]


def test_the_band_covers_what_most_runs_reach():
    lines = [np.array([[0.0, y], [end, y]]) for y, end in ((0, 10), (3, 50), (9, 99))]
    assert curves.band(lines)[:, :2].tolist() == [[0, 4], [10, 4], [50, 6]]


def test_the_mean_does_not_jump_where_seeds_end_one_after_another():
    lines = [np.array([[0.0, y], [end, y]]) for y, end in ((0, 97), (3, 98), (9, 99))]
    assert curves.band(lines)[:, :2].tolist() == [[0, 4], [97, 4]]


def test_the_band_is_scipys_bootstrap():
    values = np.random.default_rng(1).exponential(size=(20, 3))
    expected = scipy.stats.bootstrap([values], np.mean, method="percentile", rng=0)
    interval = np.array(expected.confidence_interval)
    assert stats.bootstrap_band(values) == pytest.approx(interval.T, rel=0.04)


@pytest.mark.parametrize("runs", [2, 3, 5, 30, 1000])
def test_the_interval_is_scipys(runs):
    values = np.random.default_rng(runs).normal(5, 2, runs)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert stats.mean(values) == pytest.approx([values.mean(), *expected], rel=1e-5)


def test_groups_differ_when_welchs_test_says_so():
    rng = np.random.default_rng(0)
    pairs = [(rng.normal(0, 1, rng.integers(2, 6)), rng.normal(3, 2, 4)) for _ in range(100)]
    expected = [scipy.stats.ttest_ind(a, b, equal_var=False).pvalue < 0.05 for a, b in pairs]
    assert [stats.differ(a, b) for a, b in pairs] == expected
    assert 20 < sum(expected) < 80
    assert not stats.differ([500, 500], [500, 500])


@pytest.mark.parametrize("shape", [(8, 3), (5, 3), (57, 5), (1, 1), (3, 2)])
def test_the_interquartile_mean_is_scipys(shape):
    games = np.random.default_rng(0).exponential(size=shape)
    expected = scipy.stats.trim_mean(games, 0.25, axis=None)
    assert stats.interquartile_mean(list(games)) == pytest.approx(expected)


def test_a_game_weighs_the_same_whatever_its_seeds():
    games = [np.array(runs) for runs in ([0] * 9, [1], [2], [1000])]
    assert stats.interquartile_mean(games) == pytest.approx(1.5)


def test_the_stratified_interval_is_scipys(tmp_path):
    normalised = np.random.default_rng(0).normal(np.arange(1, 6)[:, None], 0.7, (5, 5))
    runs = []
    for game, its in zip(scores.ATARI_5, normalised, strict=True):
        random, human = scores.baselines()[game]
        runs += seeds(tmp_path, game, (random + its * (human - random)).tolist(), env=game)

    def iqm(*games, axis):
        return scipy.stats.trim_mean(np.concatenate(games, axis), 0.25, axis)

    expected = scipy.stats.bootstrap(normalised, iqm, method="percentile", rng=0)
    (found,) = json_of(runs, tmp_path)["atari"]
    assert found["iqm"] == pytest.approx(iqm(*normalised, axis=0))
    interval = [found["iqm_low"], found["iqm_high"]]
    assert interval == pytest.approx(expected.confidence_interval, abs=0.03)
    assert found["atari5_low"] < found["atari5"] < found["atari5_high"]
    assert "atari10" not in found
    assert float(csv_of(runs, tmp_path)[0]["group_iqm_low"]) == found["iqm_low"]


@pytest.mark.parametrize(("better_by", "apart"), [(0.1, False), (30, True)])
def test_groups_are_told_apart_over_all_games(tmp_path, better_by, apart):
    runs = [
        run
        for game in ("pong", "boxing")
        for lr, gain in ((1, 0), (2, better_by))
        for run in seeds(tmp_path, f"{game}{lr}", [gain, gain + 4, gain + 9], env=game, lr=lr)
    ]
    note = "Over all games, the seeds are too few to tell “lr=1” and “lr=2” apart."
    assert (note in write_report(runs, tmp_path / "report.csv")) != apart


@pytest.mark.parametrize(
    ("agent", "expected"), [("DQN", [0, 12, 35, 57, 89]), ("Rainbow", [0, 6, 39, 90, 111])]
)
def test_the_atari_5_estimates_of_the_published_agents(agent, expected):
    for millions, percent in zip((2, 4, 10, 40, 200), expected, strict=True):
        known = scores.published(agent, millions * 10**6)
        games = {game: scores.human_normalised(game, score) for game, score in known.items()}
        assert round(100 * scores.median_estimate(scores.ATARI_5, games)) == percent
        assert len(games) == 55


@pytest.mark.parametrize(
    ("settings", "steps", "frames"),
    [
        ({}, 1_000_008, 4),
        ({}, 600_000, 4),
        ({}, 10**9, 200),
        ({"protocol": "classic"}, 10**6, None),
        ({"frame_skip": 3}, 10**6, None),
        ({"env_args": {"mode": 1}}, 10**6, None),
    ],
)
def test_published_scores_need_their_protocol(tmp_path, settings, steps, frames):
    settings = {"env": "alien", "protocol": "sticky"} | settings
    runs = seeds(tmp_path, "a", [900], {"steps": steps}, **settings)
    report = json_of(runs, tmp_path)
    (row,) = report["scores"]
    expected = {4: (635.0, 787.5), 200: (2437.9, 3345.5), None: (None, None)}[frames]
    assert (row.get("dqn"), row.get("rainbow")) == expected
    assert (f"DQN at {frames}M frames" in rows(page_of(runs, tmp_path))) == bool(frames)
    assert any("No published scores" in note for note in report["notes"]) != bool(frames)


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
    totals, games = map(rows, page_of(runs, tmp_path).findall("div/table"))
    assert {game: cells[-1] for game, cells in games.items()} == {
        "environment": "of human",
        "boxing": "800.0%",
        "breakout": "50.0%",
        "freeway": "0.0%",
        "pong": "100.0%",
        "tetris": "-",
        "alien": "-",
    }
    assert totals["preset=vector"] == ["4", "5", "75.0%", "75.0%"]
    assert len(scores.baselines()) == 57


def test_names_stay_text(tmp_path):
    name = '<img src=x onerror="f()">&amp;'
    failed = {"state": "failed", "reason": f"Traceback\n  ...\nValueError: {name}"}
    runs = [
        make_run(tmp_path / name, env=name, network=name, status=failed),
        make_run(tmp_path / "other", env=name, network="mlp"),
    ]
    page = page_of(runs, tmp_path)
    assert texts(page, "section/h2") == [name]
    assert f"{name}: ValueError: {name}" in texts(page, ".//p")
    assert f"network={name} (1 run)" in labels(page)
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
    steps, values = np.array([(1, 1), (3, 2), (2, 5), (3, 4)]).T
    assert curves.curve(steps, values).tolist() == [[1, 1], [2, 5], [3, 3]]


def test_bad_input_spoils_nothing(tmp_path):
    run, out = make_run(tmp_path / "run"), tmp_path / "old.html"
    out.write_text("old")
    (tmp_path / "sweep").mkdir()
    for runs, path, message in (
        ([run, Run(tmp_path)], out, "holds no run"),
        (sweep(tmp_path / "sweep"), out, "has started yet"),
        ([run], run.path / "run.json", "keep that name"),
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
