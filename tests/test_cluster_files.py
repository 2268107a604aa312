"""The files in cluster/, against the schemas of the tools that read them."""

import copy
import http.server
import json
import os
import re
import shlex
import subprocess
import sys
import threading
from importlib import metadata
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from kit import ROOT, TESTS, wait_until

from distrain.config.loading import load_config
from distrain.ray.cluster import spot_notice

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


def test_the_launchers_workers_are_shown_their_gpus():
    options = read("aws.yaml")["docker"]["worker_run_options"]
    assert {"--env NVIDIA_VISIBLE_DEVICES=all", "--env NVIDIA_DRIVER_CAPABILITIES=compute,utility"} <= set(options)


@pytest.fixture
def metadata_service():
    """A mock of EC2's, on loopback. It answers with each of `statuses` in turn, and then gives notice."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

        def do_PUT(self):
            is_right = self.path == "/latest/api/token" and self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
            self.answer(200 if is_right else 400, b"made-up")

        def do_GET(self):
            asked = (self.path, self.headers["X-aws-ec2-metadata-token"])
            if asked != ("/latest/meta-data/spot/instance-action", "made-up"):
                return self.answer(401, b"")
            self.answer(server.statuses.pop(0) if server.statuses else 200, b'{"action": "terminate"}')

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.statuses, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_a_notice_ends_the_wait_for_one(metadata_service, monkeypatch):
    monkeypatch.setattr(spot_notice, "POLL_SECONDS", 0)
    metadata_service.statuses = [404, 503, 401, 404]
    assert json.loads(spot_notice.wait_for_notice(metadata_service.url)) == {"action": "terminate"}
    assert not metadata_service.statuses


def with_commands(folder, **scripts):
    """An environment in which these commands are shell scripts."""
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return os.environ | {"PATH": os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])}


@pytest.mark.processes
def test_a_spot_notice_drains_the_launchers_worker(tmp_path, metadata_service):
    command, urls = re.subn(r"http://\S+", metadata_service.url, read("aws.yaml")["worker_start_ray_commands"][-1])
    assert urls == 1 and "169.254" not in command
    environment = with_commands(tmp_path, ray='echo "$RAY_ADDRESS $*"') | {"RAY_HEAD_IP": "127.0.0.1"}
    log = tmp_path / "log"
    subprocess.run(["bash", "-c", command.replace("/tmp/spot-notice.log", str(log))], env=environment, check=True)
    wait_until(lambda: "drain-node" in log.read_text(), 60)
    assert "127.0.0.1:6379 drain-node --reason=DRAIN_NODE_REASON_PREEMPTION --reason-message=" in log.read_text()


def test_nothing_but_the_launchers_file_knows_a_metadata_address_or_waits_for_a_notice():
    files = [*(ROOT / "distrain").rglob("*.py"), *FILES.iterdir()]
    assert [file.name for file in files if "169.254.169.254" in file.read_text()] == ["aws.yaml"]
    assert {file.name for file in files if "spot_notice" in file.read_text()} == {"aws.yaml", "spot_notice.py"}


@pytest.mark.parametrize("name", ["raycluster.yaml", "rayjob.yaml"])
def test_an_evicted_pod_has_minutes_to_drain(name):
    [group] = cluster_spec(name)["workerGroupSpecs"]
    pod = group["template"]["spec"]
    [variable] = pod["containers"][0]["env"]
    constants = metadata.distribution("ray").locate_file("ray/_private/ray_constants.py").read_text()
    assert f'"{variable["name"]}", 30.0' in constants
    assert 300 <= int(variable["value"]) < pod["terminationGracePeriodSeconds"]


@pytest.mark.parametrize(
    ("by_name", "by_slurm", "interfaces", "head"),
    [
        ("10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.1"),
        ("127.0.1.1", "10.0.0.2", "10.0.0.3", "10.0.0.2"),
        ("127.0.1.1", "127.0.1.1", "fe80::1 169.254.0.7 10.0.0.3 10.0.0.4", "10.0.0.3"),
        ("127.0.1.1", "127.0.1.1", "", None),
    ],
)
def test_slurms_head_is_never_on_loopback(tmp_path, by_name, by_slurm, interfaces, head):
    environment = with_commands(
        tmp_path,
        hostname=f'if [ "$1" = -I ]; then echo {interfaces}; else echo node1; fi',
        scontrol="echo '   NodeAddr=node1-ib NodeHostName=node1'",
        getent=f'if [ "$2" = node1-ib ]; then echo {by_slurm} STREAM; else echo {by_name} STREAM; fi',
    )
    environment |= {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "node1", "HEAD_IP": ""}
    until_it_is_chosen = re.match(r"(?s).*?\nexport RAY_ADDRESS=.*?\n", (FILES / "slurm.sbatch").read_text())[0]
    command = ["bash", "-c", until_it_is_chosen + 'echo "$RAY_ADDRESS"', "slurm.sbatch", "train"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == ((0, f"{head}:20007\n") if head else (2, "")), done.stderr
    assert head or "set HEAD_IP" in done.stderr


def test_the_image_has_the_torch_that_ci_tests_and_no_later_one_is_allowed():
    tested = re.search(r"torch==(\d+)\.(\d+)\S*", (ROOT / ".ci/run").read_text())
    assert f"ARG TORCH={tested[0]}\n" in (FILES / "Dockerfile").read_text()
    assert re.search(rf'"torch>=[\d.]+,<{tested[1]}\.{int(tested[2]) + 1}"', (ROOT / "pyproject.toml").read_text())


@pytest.mark.parametrize("name", ["slurm.sbatch", "ssh.sh"])
def test_scripts_pass_shellcheck(name):
    done = subprocess.run([Path(sys.executable).with_name("shellcheck"), FILES / name], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
