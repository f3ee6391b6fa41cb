"""The files in deploy/ against their tools' schemas, and its scripts against stand-ins.

`make deploy-check` runs those for SLURM and Ray's launcher on the real systems.
"""

import configparser
import contextlib
import gzip
import importlib.util
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from live import PATIENCE, wait_for
from qfleet import QfleetError, cli

DEPLOY = Path(__file__).parents[1] / "deploy"
STOP_SECONDS = 120  # as long as `qfleet stop` waits
# Like qfleet, it ends with 0 on SIGTERM or after `stop`.
QFLEET_THAT_WAITS = """
if [ "$1" = stop ]; then echo "$2" > "$HOME/stopped"; exit; fi
trap 'sleep 0.3; touch "$HOME/checkpoint"; exit 0' TERM
touch "$HOME/started"
until [ -e "$HOME/stopped" ]; do sleep 0.05; done
"""


@pytest.fixture
def launcher():
    return yaml.safe_load((DEPLOY / "ray-cluster.yaml").read_text())


@pytest.fixture
def manifests():
    documents = yaml.safe_load_all((DEPLOY / "kuberay-job.yaml").read_text())
    return {document["kind"]: document for document in documents}


@pytest.fixture(scope="module")
def rayjob_schema():
    if not (folder := os.environ.get("KUBERAY_SCHEMAS")):
        pytest.skip("KUBERAY_SCHEMAS names no folder with kuberay_rayjobs.crd.yaml.gz")
    text = gzip.decompress((Path(folder) / "kuberay_rayjobs.crd.yaml.gz").read_bytes())
    versions = yaml.load(text, yaml.CSafeLoader)["spec"]["versions"]
    (schema,) = (v["schema"]["openAPIV3Schema"] for v in versions if v["name"] == "v1")
    return jsonschema.Draft4Validator(strict(schema))


def strict(schema):
    """Refuse unknown fields, which Kubernetes would drop."""
    for child in schema.get("properties", {}).values():
        strict(child)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            strict(schema[key])
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


def test_launcher_file_fits_rays_schema(launcher):
    ray = Path(importlib.util.find_spec("ray").origin).parent
    jsonschema.validate(launcher, json.loads((ray / "autoscaler/ray-schema.json").read_text()))


def test_launcher_has_a_token_and_keeps_actors_off_the_gpu(launcher):
    assert launcher["auth_mode"] == "token"
    types = launcher["available_node_types"]
    assert types[launcher["head_node_type"]]["resources"] == {"CPU": 0, "GPU": 1}
    assert types["cpu_worker"]["min_workers"] < types["cpu_worker"]["max_workers"]


def test_rayjob_fits_kuberays_schema(manifests, rayjob_schema):
    assert manifests["RayJob"]["apiVersion"] == "ray.io/v1"
    rayjob_schema.validate(manifests["RayJob"])


def test_a_misspelt_field_deep_in_the_rayjob_would_fail(manifests, rayjob_schema):
    (group,) = manifests["RayJob"]["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    group["template"]["spec"]["containers"][0]["resources"]["limit"] = {}
    with pytest.raises(jsonschema.ValidationError, match="'limit' was unexpected"):
        rayjob_schema.validate(manifests["RayJob"])


def test_rayjob_has_a_token_and_trains_onto_its_claim(manifests, tmp_path):
    job = manifests["RayJob"]["spec"]
    assert job["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    head = head_pod(job)
    (volume,), (mount,) = head["volumes"], head["containers"][0]["volumeMounts"]
    claim = manifests["PersistentVolumeClaim"]["metadata"]["name"]
    assert (volume["name"], volume["persistentVolumeClaim"]["claimName"]) == (mount["name"], claim)
    options = parsed(tmp_path, *shlex.split(job["entrypoint"]))
    assert Path(cli._settings(options)["out"]).parent == Path(mount["mountPath"])


def test_a_job_trains_first_and_resumes_later(tmp_path):
    run = tmp_path / "my $run; 1"
    command = ("train-or-resume.sh", run, "pong", "--steps", "1M")
    first = parsed(tmp_path, *command)
    assert (first.command, first.target) == (cli._train, "pong")
    assert cli._settings(first) == {"address": "auto", "out": str(run), "steps": "1M"}
    run.mkdir()
    (run / "config.yaml").touch()
    later = parsed(tmp_path, *command)
    assert (later.command, later.run) == (cli._resume, str(run))
    assert cli._settings(later) == {"address": "auto"}


def test_the_image_looks_for_the_driver_where_gke_mounts_it():
    assert "/usr/local/nvidia/lib64" in image_environment()["LD_LIBRARY_PATH"].split(":")


def test_the_image_has_the_rayjobs_commands(manifests):
    job = manifests["RayJob"]["spec"]
    (copied,) = re.findall(r"^COPY (.*) /usr/local/bin/$", dockerfile(), re.MULTILINE)
    used = {job["entrypoint"].split()[0], pre_stop(job)[0], "train-or-resume.sh"}
    assert {f"deploy/{name}" for name in used} == set(copied.split())
    assert all(os.access(DEPLOY / name, os.X_OK) for name in used)


def test_a_lost_head_is_a_failure_that_kuberay_retries(manifests):
    job = manifests["RayJob"]["spec"]
    assert job["submissionMode"] == "SidecarMode"
    assert job["backoffLimit"] > 0
    # The operator refuses that mode otherwise, which its schema does not say.
    assert head_pod(job)["restartPolicy"] == "Never"
    assert not {"clusterSelector", "submitterPodTemplate"} & job.keys()


def test_a_stopped_ray_job_has_time_for_its_checkpoint(launcher):
    start = launcher["head_start_ray_commands"][-1]
    (on_launched_head,) = re.findall(r"RAY_JOB_STOP_WAIT_TIME_S=(\d+) ray start", start)
    in_image = image_environment()["RAY_JOB_STOP_WAIT_TIME_S"]
    assert min(int(on_launched_head), int(in_image)) >= STOP_SECONDS


@pytest.mark.parametrize("pod_ends", [False, True])
def test_a_pod_that_ends_stops_its_run_and_fails_its_job(manifests, tmp_path, pod_ends):
    job = manifests["RayJob"]["spec"]
    assert head_pod(job)["terminationGracePeriodSeconds"] > STOP_SECONDS
    env = stand_ins(tmp_path, qfleet=QFLEET_THAT_WAITS)
    with started(shlex.split(job["entrypoint"]), env) as entrypoint:
        subprocess.check_call(
            pre_stop(job) if pod_ends else ["qfleet", "stop", "/runs/pong"], env=env
        )
        assert entrypoint.wait(PATIENCE) == int(pod_ends)
    assert (tmp_path / "stopped").read_text() == "/runs/pong\n"


def test_a_pod_can_end_before_its_run_has_begun(manifests, tmp_path):
    env = stand_ins(tmp_path, qfleet="exit 1")
    assert subprocess.call(pre_stop(manifests["RayJob"]["spec"]), env=env) == 0


@pytest.fixture
def slurm(tmp_path):
    """The environment of a batch script. The stand-ins leave notes in `tmp_path`."""
    blocked = "import signal as s; print(s.SIGTERM in s.pthread_sigmask(s.SIG_BLOCK, []))"
    env = stand_ins(
        tmp_path,
        qfleet=QFLEET_THAT_WAITS,
        python=f'exec {shlex.quote(sys.executable)} "$@"',
        timeout="exit 124",  # the workers are still in the queue
        squeue="echo 2-00:00:00",
        sbatch='printf "%s\\n" "$@" > "$HOME/submitted"; echo "8;cluster"',
        scancel='echo "$@" > "$HOME/cancelled"',
        ray=f'python -c "{blocked}" > "$HOME/sigterm-blocked"',
    )
    return env | {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "16"}


def test_slurm_workers_are_jobs_of_their_own_that_end_with_the_head(slurm, tmp_path):
    assert "#SBATCH hetjob" not in (DEPLOY / "slurm.sbatch").read_text()
    slurm |= stand_ins(tmp_path, qfleet="exit 3")
    command = ["bash", DEPLOY / "slurm.sbatch", tmp_path / "run", "pong"]
    assert subprocess.call(command, env=slurm, cwd=DEPLOY.parent) == 3
    submitted = (tmp_path / "submitted").read_text().splitlines()
    assert {"--array=1-4", "--nodes=1", "--requeue", "--time=2-00:00:00"} <= set(submitted)
    assert (tmp_path / "cancelled").read_text() == "8\n"


def test_slurms_signal_reaches_the_run_and_spares_ray(slurm, tmp_path):
    with started(["bash", DEPLOY / "slurm.sbatch", tmp_path / "run", "pong"], slurm) as script:
        script.send_signal(signal.SIGTERM)
        assert script.wait(PATIENCE) == 0
        assert (tmp_path / "checkpoint").exists()
    assert (tmp_path / "sigterm-blocked").read_text() == "True\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """deploy/monitoring/start.py, on a machine whose root is `tmp_path`."""
    spec = importlib.util.spec_from_file_location("start", DEPLOY / "monitoring" / "start.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module._PACKAGED_PLUGINS = tmp_path / "var/lib/grafana/plugins-bundled"
    monkeypatch.setenv("PATH", str(tmp_path / "usr/sbin"))
    return module


@pytest.mark.parametrize(
    ("home", "data_sources"),
    [
        ("opt/grafana-12", "opt/grafana-12/public/app/plugins/datasource"),
        ("opt/grafana-13.2", "opt/grafana-13.2/data/plugins-bundled"),
        ("usr/share/grafana", "usr/share/grafana/public/app/plugins/datasource"),
        ("usr/share/grafana", "var/lib/grafana/plugins-bundled"),
    ],
)
def test_grafana_gets_its_home_and_its_own_data_source(start, tmp_path, home, data_sources):
    home, data_sources = install_grafana(tmp_path, home), tmp_path / data_sources
    touch(data_sources / "prometheus/plugin.json")
    command = start._grafana(tmp_path, 3000)
    assert command[:3] == [str(home / "bin/grafana"), "server", f"--homepath={home}"]
    settings = grafana_settings(command)
    assert settings["plugins.preinstall_disabled"] == "true"
    if data_sources.name == "plugins-bundled":
        assert settings["paths.bundled_plugins"] == str(data_sources)


def test_a_grafana_without_the_data_source_may_fetch_it(start, tmp_path, capsys):
    install_grafana(tmp_path, "opt/grafana-slim")
    settings = grafana_settings(start._grafana(tmp_path, 3000))
    assert settings["plugins.preinstall_disabled"] == "false"
    assert settings["plugins.preinstall_sync"] == "prometheus"
    assert "will download" in capsys.readouterr().out


def test_a_grafana_without_its_files_is_refused(start, tmp_path):
    touch(tmp_path / "usr/sbin/grafana")
    with pytest.raises(QfleetError, match=r"defaults\.ini is neither in"):
        start._grafana(tmp_path, 3000)


def install_grafana(root, home):
    """A package puts a wrapper on the path. For a tarball, the user makes a link."""
    home, on_path = root / home, root / "usr/sbin/grafana"
    for path in (home / "bin/grafana", home / "conf/defaults.ini", on_path):
        touch(path)
    if home.parent.name == "opt":
        on_path.unlink()
        on_path.symlink_to(home / "bin/grafana")
    return home


def grafana_settings(command):
    ini = configparser.ConfigParser()
    ini.read(next(word.removeprefix("--config=") for word in command if "--config=" in word))
    in_file = {f"{name}.{key}": value for name in ini for key, value in ini[name].items()}
    return in_file | dict(word[4:].split("=", 1) for word in command if word.startswith("cfg:"))


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o700)


def dockerfile():
    return (DEPLOY / "Dockerfile").read_text()


def image_environment():
    lines = re.findall(r"^ENV (.*)", dockerfile(), re.MULTILINE)
    return dict(pair.split("=", 1) for line in lines for pair in line.split())


def head_pod(job):
    return job["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]


def pre_stop(job):
    return head_pod(job)["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]


def stand_ins(folder, **scripts):
    """An environment that has these shell scripts and those of deploy/ on its path."""
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o700)
    path = f"{folder}:{DEPLOY}:{os.environ['PATH']}"
    return {"PATH": path, "HOME": str(folder), "TMPDIR": str(folder)}


@contextlib.contextmanager
def started(command, env):
    """A script's process, once it has called QFLEET_THAT_WAITS."""
    home = Path(env["HOME"])
    with subprocess.Popen(command, env=env, cwd=DEPLOY.parent) as process:
        try:
            wait_for((home / "started").exists, "the script to start qfleet")
            yield process
        finally:
            (home / "stopped").touch()


def parsed(folder, script, *arguments):
    """What the command line makes of the call that a script ends in."""
    env = stand_ins(folder, qfleet='printf "%s\\n" "$@"')
    words = subprocess.check_output([DEPLOY / script, *arguments], env=env, text=True)
    return cli._parse(words.splitlines())
