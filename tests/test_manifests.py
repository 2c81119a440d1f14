"""The cluster examples fit their schemas, and their commands our parser."""

import os
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from histolink.cli import _parser

MANIFESTS = Path(__file__).parents[1] / "manifests"
KUBERNETES = sorted((MANIFESTS / "kubernetes").glob("*.yaml"))


def documents(path):
    return {document["kind"]: document for document in yaml.safe_load_all(path.read_text())}


def container_of(document):
    [container] = document["spec"]["template"]["spec"]["containers"]
    assert container["command"] == ["histolink"]
    return container, _parser().parse_args(container["args"])


def validate(document):
    return kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), strict=True)


@pytest.mark.parametrize("path", KUBERNETES, ids=lambda path: path.name)
def test_kubernetes_examples_fit_the_schema(path):
    for document in yaml.safe_load_all(path.read_text()):
        assert validate(document)


def test_the_schema_check_sees_a_misspelt_field():
    job = documents(MANIFESTS / "kubernetes" / "prelabel.yaml")["Job"]
    job["spec"]["backofLimit"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(job)


def test_the_deployment_is_probed_where_it_listens_and_takes_its_keys_from_the_secret():
    parts = documents(MANIFESTS / "kubernetes" / "watch.yaml")
    container, options = container_of(parts["Deployment"])
    assert (options.watch, options.metrics_host, options.private_key) == ("cytomine_watch", "0.0.0.0", None)
    assert container["ports"] == [{"name": "metrics", "containerPort": options.metrics_port}]
    assert container["livenessProbe"]["httpGet"] == {"path": "/healthz", "port": "metrics"}
    assert container["readinessProbe"]["httpGet"] == {"path": "/readyz", "port": "metrics"}
    assert container["envFrom"] == [{"secretRef": {"name": parts["Secret"]["metadata"]["name"]}}]


def test_the_job_reads_and_writes_its_volumes():
    container, options = container_of(documents(MANIFESTS / "kubernetes" / "prelabel.yaml")["Job"])
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert options.slides == [mounts["slides"]]
    assert options.output.startswith(mounts["results"] + "/")


@pytest.mark.skipif(os.name == "nt", reason="needs bash")
def test_the_slurm_script_runs_a_command_that_parses(tmp_path):
    script = MANIFESTS / "slurm" / "prelabel.sbatch"
    subprocess.run(["bash", "-n", script], check=True)
    (tmp_path / "histolink").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "histolink").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_CPUS_PER_TASK": "8"}
    words = subprocess.check_output(["bash", script, "my slides", "out", "--marker", "er"], env=environment, text=True)
    options = _parser().parse_args(words.splitlines())
    assert (options.slides, options.output, options.workers, options.marker) == (["my slides"], "out", 8, "er")
