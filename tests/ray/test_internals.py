"""Each private part of Ray that distrain uses is still there, and still does what it did. No test here starts Ray."""

import inspect
import math
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from kit import ROOT
from ray._private import node, ray_constants, ray_logging, services, state, utils, worker
from ray._raylet import AuthenticationTokenLoader, InnerGcsClient
from ray.core.generated import gcs_pb2
from ray.tune.schedulers import MedianStoppingRule, PopulationBasedTraining

from distrain.ray.internals import core, train, tune


def test_no_other_module_imports_a_private_part_of_ray():
    private = re.compile(r"\bray(\.\w+)*\.(_[a-z]|v2\b)")
    files = [file for file in (ROOT / "distrain").rglob("*.py") if file.parent.name != "internals"]
    assert len(files) > 100 and [file.name for file in files if private.search(file.read_text())] == []


def test_the_clusters_state_gives_free_resources_and_draining_nodes_by_node(monkeypatch):
    free = gcs_pb2.AvailableResources(node_id=b"\x01", resources_available={"CPU": 2})
    accessor = mock.create_autospec(state.GlobalStateAccessor, instance=True)
    accessor.get_all_available_resources.return_value = [free.SerializeToString()]
    accessor.get_draining_nodes.return_value = {"02": 0}
    monkeypatch.setattr(state.state, "_connect_and_get_accessor", lambda: accessor)
    assert (core.free_resources(), core.draining_nodes()) == ({"01": {"CPU": 2}}, {"02"})


@pytest.mark.parametrize("instance_id", ["", "i-123"])
def test_an_autoscaler_is_known_by_its_nodes_instance_ids(monkeypatch, instance_id):
    assert "worker.gcs_client = " in inspect.getsource(worker.connect)
    client = mock.create_autospec(InnerGcsClient, instance=True)
    client.get_all_node_info.return_value = {"01": gcs_pb2.GcsNodeInfo(instance_id=instance_id)}
    monkeypatch.setattr(worker.global_worker, "gcs_client", client, raising=False)
    assert core.has_autoscaler() == bool(instance_id)


def test_ray_can_be_held_to_the_loopback_address(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *given: pytest.fail("it routed outwards"))
    with core.on_loopback():
        assert services.get_node_ip_address() == "127.0.0.1"
    assert ray_constants.ENABLE_RAY_CLUSTER


def test_rays_daemons_start_in_sessions_of_their_own(monkeypatch):
    monkeypatch.setattr(services, "ConsolePopen", popen := mock.Mock())
    with core.in_own_sessions():
        services.start_ray_process(["true"], "raylet", fate_share=False)
    assert popen.call_args.kwargs["start_new_session"] and services.ConsolePopen is popen


def test_an_embedded_head_starts_only_its_control_store(monkeypatch):
    head = mock.create_autospec(node.Node, instance=True)
    head._gcs_address = head._gcs_client = None
    head._ray_params = SimpleNamespace(no_monitor=False, ray_client_server_port=None, include_dashboard=False)
    head._logs_dir = ""
    monkeypatch.setattr(services, "start_ray_process", lambda *given, **options: pytest.fail("a process was started"))
    with core.without_cluster_services():
        head.start_monitor.side_effect = lambda: node.Node.start_monitor(None)
        head.start_api_server.side_effect = lambda **options: node.Node.start_api_server(None, **options)
        node.Node.start_head_processes(head)
        assert utils.get_dashboard_dependency_error()
    started = [name for name, *_ in head.method_calls if name.startswith("start_")]
    assert started == ["start_gcs_server", "start_monitor", "start_api_server"]
    assert "utils.get_dashboard_dependency_error()" in inspect.getsource(services.start_raylet)
    assert utils.get_dashboard_dependency_error() is None


def test_the_raylet_knows_each_lean_setting():
    raylet = Path(services.RAYLET_EXECUTABLE).read_bytes()
    assert [name for name in core.LEAN_SYSTEM_CONFIG if f"RAY_{name}\0".encode() not in raylet] == []


def test_workers_output_goes_to_the_log_in_place_of_the_console(monkeypatch):
    assert re.search(r'add_handler\(\s*"ray_print_logs"', inspect.getsource(worker.connect))
    dispatcher, printed, logged = ray_logging.global_worker_stdstream_dispatcher, [], []
    monkeypatch.setattr(dispatcher, "handlers", [])
    dispatcher.add_handler("ray_print_logs", printed.append)
    core.divert_worker_logs(logged.append)
    dispatcher.emit({"pid": 7, "ip": "host1", "lines": ["hello"]})
    assert (printed, logged) == ([], ["(process 7 on host1) hello\n"])


def test_rays_notices_go_to_the_log(monkeypatch):
    monkeypatch.setattr(worker, "_internal_kv_initialized", lambda: False)
    driver, stopped, logged = mock.Mock(), mock.Mock(), []
    driver.gcs_error_subscriber.poll.return_value = (None, {"job_id": None, "error_message": "a node is dead"})
    stopped.is_set.side_effect = [False, True]
    with core.notices_diverted(logged.append):
        worker.listen_error_messages(driver, stopped)
    assert logged == ["(raylet) a node is dead\n"]


def test_a_new_auth_token_is_read_once_the_old_is_forgotten(monkeypatch):
    monkeypatch.setattr(core, "AuthenticationTokenLoader", loader := mock.Mock())
    loader.instance.return_value = mock.create_autospec(AuthenticationTokenLoader.instance())
    core.forget_auth_token()
    loader.instance().reset_cache.assert_called_once_with()


@pytest.mark.processes
def test_a_worker_has_trains_context_and_keeps_its_own_print_and_logger():
    code = """
import builtins, logging, os, ray.train
from distrain.ray.internals.train import TrainWorker
before = builtins.print, list(logging.root.handlers)
TrainWorker().take_rank("run", 2, ["a", "b", "b"])
own = ray.train.get_context()
places = own.get_world_rank(), own.get_world_size(), own.get_local_rank(), own.get_local_world_size()
assert (*places, own.get_node_rank(), os.environ["LOCAL_RANK"]) == (2, 3, 1, 2, 1, "1")
assert (builtins.print, logging.root.handlers) == before and not ray.is_initialized()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_bundle_becomes_an_actors_options():
    options = train.actor_options({"CPU": 2, "GPU": 0.5, "licence": 1})
    assert (options["num_cpus"], options["num_gpus"], options["resources"]) == (2, 0.5, {"licence": 1})


def added(scheduler):
    controller, trial = mock.Mock(search_alg=None), mock.MagicMock(config={"lr": 1})
    trial.run_metadata.checkpoint_manager.checkpoint_config.num_to_keep = None
    trial.is_finished.return_value = False
    scheduler.on_trial_add(controller, trial)
    return trial


def test_median_stopping_hears_again_from_a_trial_whose_stop_is_undone():
    rule = MedianStoppingRule("rows", "score", "min", grace_period=0, min_samples_required=1, min_time_slice=math.inf)
    good, poor = added(rule), added(rule)
    rule.on_trial_result(None, good, {"rows": 1, "score": 0})
    for _ in range(2):
        assert rule.on_trial_result(None, poor, {"rows": 1, "score": 9}) == rule.STOP
        tune.undo_stop(rule, poor)


def test_pbt_ranks_trials_by_restored_scores_and_waits_for_its_next_interval():
    pbt = PopulationBasedTraining("rows", "score", "min", perturbation_interval=10, hyperparam_mutations={"lr": [1, 2]})
    good, poor = added(pbt), added(pbt)
    tune.restore_pbt_score(pbt, good, {"rows": 25, "score": 0})
    tune.restore_pbt_score(pbt, poor, {"rows": 25, "score": 9})
    assert pbt._quantiles() == ([poor], [good])
    assert pbt.on_trial_result(None, poor, {"rows": 29, "score": 9}) == pbt.CONTINUE
    assert tune.mutated_keys(pbt) == ["lr"]
