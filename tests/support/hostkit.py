"""A Ray cluster of several hosts on this machine, and a run whose pace a test controls."""

import contextlib
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kit import TESTS, fragile, seen, wait_until

HEAD = "10.77.0.10"
# Ray gives up on a silent host after about a minute; with these it takes a quarter of that.
IMPATIENT = {
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_health_check_failure_threshold": "3",
}


class Hosts:
    """Host 0 is the head, and has no CPU for workers. Each host, and this process, has its own disk at `local`."""

    def __init__(self, folder, **settings):
        self.folder, self.local = folder, folder / "local"
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        # Ray lowers its workers' priority, and on a busy machine they would then hardly run.
        self.environment = os.environ | {"HOSTS_DIR": str(folder), "PATH": path, "RAY_worker_niceness": "0"} | settings

    @property
    def token(self):
        return (self.folder / "token").read_text()

    def do(self, *words):
        # Linux shares the processors out by session, so a host in its own keeps up its heartbeats on a busy machine.
        command = [TESTS / "tools" / "hosts", *map(str, words)]
        subprocess.run(command, env=self.environment, check=True, timeout=180, start_new_session=True)

    def disk(self, host):
        """Where this process finds what the host has at `local`."""
        return self.folder / f"disk{host}"

    def is_up(self, host):
        return (self.folder / f"{host}.pid").exists()

    def replace(self, host):
        if self.is_up(host):
            self.do("kill", host)
        self.do("start", host)

    def drain(self, host):
        """The notice that a spot instance gets."""
        notice = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot", "--deadline-remaining-seconds=300"]
        self.do("exec", host, "ray", "drain-node", *notice)

    def start(self, host, command, log):
        with open(log, "w") as file:
            words = [TESTS / "tools" / "hosts", "exec", str(host), *map(str, command)]
            return subprocess.Popen(words, env=self.environment, stdout=file, stderr=file)


@contextlib.contextmanager
def cluster(workers, **settings):
    with tempfile.TemporaryDirectory(prefix="h", dir="/tmp") as folder:  # Ray's socket paths must be short
        hosts = Hosts(Path(folder), **settings)
        try:
            hosts.do("up", workers)
            yield hosts
        finally:
            hosts.do("down")


@contextlib.contextmanager
def autoscaled(most, **resources):
    """A head whose autoscaler is Ray's own, as the launcher starts it. What it adds are processes on that host."""
    module = "ray.autoscaler._private.fake_multi_node.node_provider"
    head = importlib.import_module(module).FAKE_HEAD_NODE_ID
    # As an external provider, since Ray's wheel lacks the file of defaults for its type `fake_multinode`.
    provider = {"type": "external", "module": f"{module}.FakeMultiNodeProvider", "head_node_id": head}
    provider |= {"launch_multiple": True, "disable_node_updaters": True, "disable_launch_config_check": True}
    worker = {"resources": resources | {"object_store_memory": 10**8}, "max_workers": most, "node_config": {}}
    own = "ray.head.default"  # the provider knows the head by no other name
    kinds = {own: {"resources": {"CPU": 0}, "max_workers": 0, "node_config": {}}, "worker": worker}
    config = {"cluster_name": "test", "provider": provider, "available_node_types": kinds, "head_node_type": own}
    stages = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    config |= {f"{stage}_commands": [] for stage in stages}
    config |= {"auth": {}, "file_mounts": {}, "cluster_synced_files": []}
    settings = {"RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_FAKE_CLUSTER": "1"}
    settings |= {"RAY_CLOUD_INSTANCE_ID": head, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(config | {"max_workers": most, "idle_timeout_minutes": 5}, file)
        file.flush()
        with cluster(0, HEAD_ARGS=f"--autoscaling-config={file.name}", **settings) as hosts:
            yield hosts


class Paced:
    """`fragile`, for 120 steps. They are slow until `hurry`, and `notes` is a folder that all hosts share."""

    def __init__(self, folder, notes, **config):
        self.folder = notes  # for `seen`
        notes.mkdir(parents=True, exist_ok=True)
        rows = {"train": {"use": "samples.py:Noisy", "rows": 720}, "valid": {"use": "samples.py:Noisy", "rows": 7}}
        settings = {"data": rows, "epochs": 2, "accumulate": 1, "checkpoint": {"every": 7}, "dir": str(notes / "out")}
        settings["optimizer"] = {"use": "torch.optim:SGD", "lr": {"cosine": [0.02, 0.002]}, "momentum": 0.9}
        self.project = fragile(folder, {"use": "paced.py:Paced", "notes": str(notes)}, **settings | config)
        self.project.dir = notes / "out"
        shutil.copy(TESTS / "support" / "paced.py", folder)

    def begun(self):
        """The last step that some worker has begun, counted from 0."""
        return max(seen(self), default=-1) if (self.folder / "seen").exists() else -1

    def hold_after(self, step, alive=lambda: True):
        """Lets the run pass `step`, then holds it in the middle of a step."""
        self.release()
        wait_until(lambda: self.begun() > step or not alive())
        (self.folder / "hold").touch()
        wait_until(lambda: (self.folder / "held").exists() or not alive())
        assert alive()
        return self.begun()

    def release(self):
        for name in ("hold", "held"):
            (self.folder / name).unlink(missing_ok=True)

    def hurry(self):
        (self.folder / "hurry").touch()
        self.release()
        return self
