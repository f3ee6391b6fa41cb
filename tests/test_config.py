"""Settings as people type them."""

import pytest

from probes import plan_for
from qfleet import Config, QfleetError
from qfleet.planning.hardware import Hardware
from qfleet.planning.plan import make_plan
from qfleet.planning.presets import PRESETS
from qfleet_core.settings import config_file

CLEAN = "env: CartPole-v1\nlr: 0.0001\ncapacity: 1000000\nn_step: 10\nsamples_per_insert: 'off'\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return plan_for(tmp_path / "c.yaml").stored

    return read


@pytest.mark.parametrize(
    "typed",
    [
        *(CLEAN.replace("0.0001", n) for n in ("1e-4", "1E-04", ".0001", "'1e-4'")),
        *(CLEAN.replace("1000000", n) for n in ("1e6", "1_000_000", "1M", "1000k", "1.0e+6")),
        CLEAN.replace("n_step: 10", "n-step: 010  # ten"),
        CLEAN.replace("'off'", "off"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}env_args:\n\n",
        CLEAN + "dueling: yes\nhidden: 128, 128\n",
    ],
)
def test_a_typed_file_means_the_same_as_a_clean_one(read, typed):
    assert read(typed) == read(CLEAN)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("n-step: 2", r"n-step is set twice \(line 6\)"),
        ("gama: 0.9", "Unknown setting 'gama'. Did you mean 'gamma'"),
        ("gamma: 0,9", "gamma cannot be '0,9'"),
        ("gamma: 1.5", "gamma cannot be 1.5"),
        ("gamma:", "gamma cannot be None"),
        ("gamma: true", "gamma cannot be True"),
        ("warmup: 1,000", "warmup cannot be '1,000'"),
        ("warmup: 1.5", "warmup cannot be 1.5"),
        ("warmup: 1e999", "warmup cannot be"),
        ("time: 1:30", "time cannot be '1:30'"),
        ("actors: 1M", "less than or equal to 4096"),
        ("warmup: 2M", r"warmup \(2,000,000\) is above capacity"),
        ("tau: 0.1", "tau has no effect unless target is polyak"),
        ("replay: uniform\nalpha: 0.7", "alpha has no effect unless replay is prioritized"),
        ("protocol: sticky", "protocol has no effect unless the environment is an Atari game"),
        ("network: nature", "needs images"),
        ("shift_share: 0.5", "shift_share needs images"),
        ("network: natur", "Did you mean 'nature'"),
        ("preset: dqn", "preset is one of"),
        ("env_args: {gravity: 1}", "gravity"),
        ("\tseed: 1", "not valid YAML.*line 6"),
        ("env_args: {a: &x [1], b: *x}", "aliases"),
        ("loss: !!python/name:os.system", "not valid YAML"),
        ("#" * 300_000, "larger than the limit"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named(read, extra, message):
    with pytest.raises(QfleetError, match=message):
        read(CLEAN + extra)


def test_times_take_units():
    assert [Config(env="", time=t).time for t in ("90", "10m", "15min", "2h")] == [
        90,
        600,
        900,
        7200,
    ]


def test_assignments_reach_the_environments_arguments():
    pairs = ["n-step=3", "env_args.g=1e-4", "env_args.map-name=8x8", "out=007", "hidden=[64, 64]"]
    expected = {"n_step": 3, "env_args": {"g": 1e-4, "map-name": "8x8"}, "out": "007"}
    assert config_file.assignments(pairs) == expected | {"hidden": [64, 64]}


@pytest.mark.parametrize("preset", PRESETS)
def test_a_runs_own_config_repeats_it(read, preset):
    recorded = plan_for("pong", preset=preset, capacity=1000).stored
    assert read(config_file.dump(recorded)) == recorded


def test_text_that_looks_like_a_number_stays_text(tmp_path):
    settings = {"env_args": {"a": "1e5", "b": "null", "c": "off", "d": 1e-7, "e": "<b>é"}}
    (tmp_path / "c.yaml").write_text(config_file.dump(settings))
    assert config_file.read(tmp_path / "c.yaml") == settings


def test_an_option_may_turn_off_what_a_file_had_set(tmp_path):
    (tmp_path / "c.yaml").write_text(config_file.dump(plan_for("CartPole-v1").stored))
    assert "alpha" not in plan_for(tmp_path / "c.yaml", replay="uniform").stored


def test_a_replay_larger_than_memory_is_refused_with_the_figures():
    small = Hardware(cores=2, gpu=False, memory=10**9)
    assert make_plan(Config(env="pong", capacity="1M"), small)  # it fits once compressed
    with pytest.raises(
        QfleetError, match=r"10,000,000 transitions .* may use 0.8 GB of the 1.0 GB"
    ):
        make_plan(Config(env="pong", capacity="10M"), small)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"actors": 9}, "9 actors need 9 CPUs.* at most 8"), ({"device": "cuda"}, "has 0 GPUs")],
)
def test_what_a_cluster_can_never_give_is_refused(settings, message):
    with pytest.raises(QfleetError, match=message):
        make_plan(Config(env="CartPole-v1", **settings), Hardware(8, 0, 10**10, cluster=True))


def test_a_free_running_fleet_takes_only_the_cores_that_are_up():
    cluster = Hardware(20, True, 10**11, cluster=True, autoscaling=True)
    plan = make_plan(Config(env="pong", preset="apex"), cluster)
    assert (plan.actors, plan.config.shards) == (17, 4)


def test_a_cluster_that_can_grow_is_asked_for_what_it_does_not_have_yet():
    empty = Hardware(0, False, None, cluster=True, autoscaling=True)
    plan = make_plan(Config(env="pong", actors=200, device="cuda"), empty)
    assert (plan.actors, plan.config.device, plan.config.preset) == (200, "cuda", "long")
    assert make_plan(Config(env="pong"), empty).config.device == "cpu"


@pytest.mark.parametrize(
    ("settings", "gpus", "preset"),
    [
        ({"time": "10min"}, 0, "fast"),
        ({"time": "1h"}, 0, "long"),
        ({"time": "1h", "steps": "1M"}, 0, "fast"),
        ({"time": "1h", "until_score": 18}, 0, "fast"),
        ({}, 0, "long"),
        ({"time": "10min"}, 1, "long"),
        ({"time": "10min", "device": "cpu"}, 1, "fast"),
        ({"steps": "50k"}, 1, "fast"),
        ({"time": "1h", "preset": "fast"}, 1, "fast"),
    ],
)
def test_the_atari_recipe_follows_the_budget_and_the_hardware(settings, gpus, preset):
    plan = make_plan(Config(env="pong", **settings), Hardware(8, gpus, 10**11))
    assert plan.stored["preset"] == preset


def test_the_reference_page_is_current():
    from docs.make_configuration import PAGE, render

    assert PAGE.read_text() == render(), "run: python docs/make_configuration.py"
