"""The files in cluster/, against the schemas of the tools that read them."""

import copy
import json
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from kit import ROOT, TESTS

from distrain.config.loading import load_config

FILES = ROOT / "cluster"
KUBERAY = yaml.safe_load((TESTS / "support" / "kuberay_fields.yaml").read_text())
KUBERNETES = "1.33"
PLAIN = {"string": [str], "integer": [int], "boolean": [bool], "number": [int, float]}


def read(name):
    return yaml.safe_load((FILES / name).read_text())


def check(value, kind, where=""):
    if isinstance(kind, list):
        assert isinstance(value, list), where
        for item in value:
            check(item, kind[0], where)
    elif kind in ("PodTemplateSpec", "ObjectMeta"):
        holder = {"template": value} if kind == "PodTemplateSpec" else {"metadata": value}
        kubernetes_validate.validate({"apiVersion": "v1", "kind": "PodTemplate", **holder}, KUBERNETES, strict=True)
    elif kind == "strings":
        assert all(isinstance(item, str) for item in value.values()), where
    elif kind in PLAIN:
        assert type(value) in PLAIN[kind], where
    elif kind in KUBERAY["choices"]:
        assert value in KUBERAY["choices"][kind], where
    else:
        fields = KUBERAY["types"][kind]
        for name in KUBERAY["required"].get(kind, ()):
            assert name in value, f"{where}.{name} is required"
        for name, item in value.items():
            assert name in fields, f"{where}.{name}"
            check(item, fields[name], f"{where}.{name}")


def cluster_spec(name):
    spec = read(name)["spec"]
    return spec.get("rayClusterSpec", spec)


@pytest.mark.parametrize("name", ["raycluster.yaml", "rayjob.yaml"])
def test_manifests_have_only_fields_that_kuberay_and_kubernetes_know(name):
    manifest = read(name)
    assert manifest["apiVersion"] == "ray.io/v1"
    check(manifest, manifest["kind"])


def test_that_check_finds_a_misspelling_at_any_depth():
    shallow, deep = read("raycluster.yaml"), read("raycluster.yaml")
    shallow["spec"]["workerGroupSpecs"][0]["maxReplica"] = 1
    deep["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["volumeMount"] = []
    with pytest.raises(AssertionError, match="maxReplica"):
        check(shallow, "RayCluster")
    with pytest.raises(kubernetes_validate.ValidationError, match="volumeMount"):
        check(deep, "RayCluster")


def test_that_check_finds_a_missing_field_and_a_wrong_type():
    missing, mistyped = read("rayjob.yaml"), read("rayjob.yaml")
    del missing["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["minReplicas"]
    mistyped["spec"]["backoffLimit"] = True
    with pytest.raises(AssertionError, match="minReplicas is required"):
        check(missing, "RayJob")
    with pytest.raises(AssertionError, match="backoffLimit"):
        check(mistyped, "RayJob")


@pytest.mark.parametrize("name", ["raycluster.yaml", "rayjob.yaml"])
def test_pods_share_storage_have_shared_memory_and_are_closed_to_strangers(name):
    spec, claim = cluster_spec(name), read("storage.yaml")
    kubernetes_validate.validate(claim, KUBERNETES, strict=True)
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    assert spec["authOptions"] == {"mode": "token"} and spec["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert spec["rayVersion"].split(".")[:2] == metadata.version("ray").split(".")[:2]
    for group in [spec["headGroupSpec"], *spec["workerGroupSpecs"]]:
        pod = group["template"]["spec"]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in pod["containers"][0]["volumeMounts"]}
        assert mounted["/shared"]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
        assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"


def test_the_rayjob_runs_a_valid_config_of_the_image_on_the_gpus_that_it_has():
    _, verb, config, *overrides = shlex.split(read("rayjob.yaml")["spec"]["entrypoint"])
    copies = dict(re.findall(r"^COPY (\S+) (\S+)$", (FILES / "Dockerfile").read_text(), re.MULTILINE))
    assert verb == "train" and config.startswith(copies["examples"])
    loaded = load_config(config.replace(copies["examples"], str(ROOT / "examples")), overrides)
    [group] = cluster_spec("rayjob.yaml")["workerGroupSpecs"]
    gpus = group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert loaded.cluster.workers == group["replicas"] * int(gpus) and loaded.dir.startswith("/shared/")


def test_the_image_copies_files_that_exist():
    lines = re.findall(r"^COPY (.+) \S+$", (FILES / "Dockerfile").read_text(), re.MULTILINE)
    sources = [source for line in lines for source in line.split()]
    assert "distrain" in sources and all((ROOT / source).exists() for source in sources)


def test_the_launcher_file_fits_rays_schema():
    schema = json.loads(metadata.distribution("ray").locate_file("ray/autoscaler/ray-schema.json").read_text())
    config = read("aws.yaml")
    jsonschema.validate(config, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(copy.deepcopy(config) | {"max_worker": 1}, schema)
    assert config["auth_mode"] == "token" and "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert config["available_node_types"]["spot-gpu"]["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}


@pytest.mark.parametrize("name", ["slurm.sbatch", "ssh.sh"])
def test_scripts_pass_shellcheck(name):
    done = subprocess.run([Path(sys.executable).with_name("shellcheck"), FILES / name], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
