"""The files in deploy/ against the schemas of the tools that read them."""

import gzip
import importlib.util
import json
import os
import shlex
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml

from qfleet import cli

DEPLOY = Path(__file__).parents[1] / "deploy"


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
    head = job["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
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


def parsed(folder, script, *arguments):
    """What the command line makes of the call that a script ends in."""
    echo = folder / "qfleet"
    echo.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    echo.chmod(0o700)
    env = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
    words = subprocess.check_output([DEPLOY / script, *arguments], env=env, text=True)
    return cli._parse(words.splitlines())
