"""On a GPU. Only the test that is marked so needs Ray."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
from forks import finish, launch
from kit import Project, assert_same_run, fragile, series
from layoutkit import Contrastive, Language, language, plain_loop
from splitkit import plain_pytorch, ragged

import distrain
from distrain.checkpoint import staging
from distrain.data.loading.moving import _copy_stream, to_device

pytestmark = pytest.mark.cuda
ON_GPU = "cluster.gpus=1"


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.03)])
@pytest.mark.parametrize("ranks", [0, 1], ids=["alone", "nccl"])
def test_micro_batches_on_a_gpu_equal_plain_pytorch(tmp_path, precision, tolerance, ranks):
    project, net, loss = ragged(tmp_path, clip=0.9, precision=precision, micro_batch_size=3)
    run = finish(project, ON_GPU, ranks=ranks)
    torch.testing.assert_close(run.weights("latest"), plain_pytorch(net, loss, clip=0.9)[0], rtol=0, atol=tolerance)
    assert run.records[0]["time"]["gpu_memory_gb"] > 0 and "(cuda)" in project.log


def test_an_fp16_overflow_lowers_the_scale_with_no_alarm(tmp_path):
    project, _, _ = ragged(
        tmp_path, precision="fp16", log={"every": 1}, optimizer={"use": "torch.optim:SGD", "lr": 1e-5}
    )
    run = finish(project.table(x=[[90.0, 0, 0]] * 40, y=[[1.0]] * 40), ON_GPU, ranks=1)
    scales = [scale for _, scale in series(run, "loss_scale")]
    assert run.skipped and run.updates and scales[run.skipped] <= 65536 / 2 and not run.events
    assert all(value.isfinite().all() for value in run.weights().values())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_killed_run_ends_bit_for_bit_the_same_under_nccl(tmp_path, precision):
    task = {"norm": True, "fate": "kill", "nan_at": 4}
    calm = fragile(tmp_path / "a", task, precision=precision, ema=0.9)
    killed = fragile(tmp_path / "b", task | {"at": [3, "v7"]}, precision=precision, ema=0.9)
    for _ in range(2):
        assert launch(killed, ON_GPU, ranks=1).wait() == [-9]
    assert_same_run(finish(calm, ON_GPU, ranks=1), finish(killed, ON_GPU, ranks=1))


def test_an_exact_run_with_a_whole_loss_equals_plain_pytorch_and_repeats_under_nccl(tmp_path):
    settings = {"kind": Contrastive, "exact": True, "recompute": True}
    alone, joined = (finish(language(tmp_path / str(ranks), **settings), ON_GPU, ranks=ranks) for ranks in (0, 1))
    assert_same_run(alone, joined)
    task, _ = plain_loop(Contrastive("plain"))
    torch.testing.assert_close(alone.weights("latest"), dict(task.state_dict()), rtol=0, atol=1e-4)


NO_SUCH_COLLECTIVE = 77


def share_the_first_gpu():
    """NCCL refuses two workers on one GPU. gloo takes them, if its build has these collectives for CUDA."""
    os.environ["LOCAL_RANK"] = "0"
    dist.init_process_group("gloo")
    own, whole = torch.ones(2, device="cuda"), torch.ones(4, device="cuda")
    try:
        with warnings.catch_warnings(action="ignore"):  # of their new names
            dist.all_to_all_single(torch.empty_like(own), own)
            dist.all_gather_into_tensor(whole, own)
            dist.reduce_scatter_tensor(own, whole)
    except RuntimeError as error:
        print(error, flush=True)
        os._exit(NO_SUCH_COLLECTIVE)


@pytest.fixture(params=["one_gpu_by_gloo", pytest.param("two_gpus", marks=pytest.mark.cuda(2))])
def on_two_workers(request):
    def train(project, *overrides):
        before = share_the_first_gpu if request.param == "one_gpu_by_gloo" else None
        started = launch(project, ON_GPU, *overrides, ranks=2, before=before)
        if NO_SUCH_COLLECTIVE in (statuses := started.wait()):
            pytest.skip(f"gloo cannot do it on a GPU: {started.output.splitlines()[-1]}")
        assert statuses == [0, 0] and "(cuda)" in started.output, started.output
        return project.open()

    return train


@pytest.mark.parametrize("layout", ["recompute", "shard"])
def test_two_workers_equal_plain_pytorch(tmp_path, on_two_workers, layout):
    run = on_two_workers(language(tmp_path, micro_batch_size=4), f"{layout}=true")
    task, losses = plain_loop(Language())
    torch.testing.assert_close(run.weights("latest"), dict(task.state_dict()), rtol=0, atol=1e-4)
    assert [loss for _, loss in series(run)] == pytest.approx(losses, rel=1e-4)


SHARDS = ["shard=true", "recompute=true"]


@pytest.mark.parametrize(
    ("layout", "optimizer"),
    [([], "AdamW"), (SHARDS, "AdamW"), (SHARDS, "Adafactor")],
    ids=["replicas", "shards", "gathered_shards"],
)
def test_two_exact_workers_give_the_bits_of_one(tmp_path, on_two_workers, layout, optimizer):
    settings = {"how": "noisy sometimes", "exact": True, "precision": "bf16", "micro_batch_size": 4}
    settings["optimizer"] = {"use": f"torch.optim:{optimizer}", "lr": 0.01}
    two = on_two_workers(language(tmp_path / "two", **settings), *layout)
    one = finish(language(tmp_path / "one", **settings), ON_GPU)
    # Not the events: the probe warns of BatchNorm with a figure that it estimates, and otherwise on shards.
    torch.testing.assert_close(two.weights("latest"), one.weights("latest"), rtol=0, atol=0)
    assert [line["metrics"] for line in two.records] == [line["metrics"] for line in one.records]


def take_the_second_gpu():
    os.environ["LOCAL_RANK"] = "1"


@pytest.mark.cuda(2)
def test_worker_0_need_not_have_the_first_gpu(tmp_path):
    project, net, loss = ragged(tmp_path)
    run = finish(project, ON_GPU, ranks=1, before=take_the_second_gpu)
    torch.testing.assert_close(run.weights("latest"), plain_pytorch(net, loss)[0], rtol=0, atol=1e-5)
    assert "Traceback" not in project.log  # of the thread that pins memory


def test_nested_batches_reach_the_device():
    moved = to_device({"a": [torch.ones(1), (torch.ones(2), "text")]}, torch.device("cuda", 0))
    assert moved["a"][0].is_cuda and moved["a"][1][0].is_cuda and moved["a"][1][1] == "text"


def test_a_batch_is_copied_while_earlier_kernels_run_and_is_whole_when_read():
    device, sums = torch.device("cuda", 0), []
    batches = [torch.full((1 << 20,), float(number)).pin_memory() for number in range(8)]
    for batch in batches:
        moved = to_device(batch, device)
        torch.cuda._sleep(200_000_000)  # cycles: the next copies are over before this batch is read
        sums.append(moved.sum())
    _copy_stream(device).synchronize()
    assert not torch.cuda.current_stream().query()
    assert [float(each) for each in sums] == [number << 20 for number in range(8)]


def test_events_give_a_time_only_if_both_are_timed_and_recorded_and_complete():
    """The pretend GPUs must have the rules of real ones."""
    stream = torch.cuda.current_stream()
    began, ended, unused = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    assert stream.record_event(began) is began and unused.query()
    untimed = stream.record_event()
    torch.cuda._sleep(2_000_000_000)
    stream.record_event(ended)
    assert not ended.query()
    with pytest.raises(RuntimeError, match="completed"):
        began.elapsed_time(ended)
    torch.ones(1, device="cuda").item()
    assert began.query() and ended.query() and began.elapsed_time(ended) > 0
    for other, complaint in ((untimed, "enable_timing"), (unused, "recorded")):
        with pytest.raises(ValueError, match=complaint):
            began.elapsed_time(other)


class Dense(distrain.Task):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))

    def loss(self, batch, ctx):
        errors = self.net(batch["x"]).square()
        return {"loss": distrain.Mean(errors.sum(), (errors >= 0).sum()), "largest": errors.max()}


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_a_step_waits_for_the_device_once_however_many_micro_batches_it_has(tmp_path, monkeypatch, optimizer):
    waits, wait_for_event = [], torch.cuda.Event.synchronize

    def counted(event):
        known = len(caught)
        wait_for_event(event)
        del caught[known:]
        warnings.warn("synchronizing with an event", stacklevel=1)

    class Count(distrain.Callback):
        def on_step(self, state, loss, applied):
            waits.append(sum("synchroniz" in str(each.message) for each in caught))
            torch.cuda.set_sync_debug_mode("warn" if state.step < 20 else "default")

    project = Project(
        tmp_path, task="test_cuda:Dense", data={"train": "t.parquet"}, steps=20, batch_size=4, accumulate=3
    )
    busy = {"callbacks": [Count], "cluster.gpus": 1, "log.every": 2, "spike.warmup": 12, "spike.snapshot_every": 4}
    busy["optimizer"] = {"use": f"torch.optim:{optimizer}", "lr": 1e-3}
    monkeypatch.setattr(torch.cuda.Event, "synchronize", counted)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        distrain.train(project.table(x=[[1.0, 2.0, 3.0]] * 240).config, busy)
    assert waits[-1] - waits[-11] == 10


@pytest.mark.parametrize("roomy", [False, True], ids=["a full gpu", "a roomy gpu"])
def test_a_host_copy_has_the_values_of_its_moment(monkeypatch, roomy):
    monkeypatch.setattr(staging, "_is_roomy", lambda gpu, size: roomy)
    memory, state = (
        staging.StagingBuffers(),
        {"on": [torch.zeros(1 << 24, device="cuda") for _ in range(4)], "off": torch.zeros(1)},
    )
    assert memory.make_room(state, spare=0)
    torch.cuda._sleep(200_000_000)
    torch._foreach_add_(state["on"], 1)
    copy = memory.take(state)
    torch._foreach_add_(state["on"], 1)
    state["off"] += 1
    memory.wait()
    assert all((each == 1).all() for each in copy["on"]) and copy["off"] == 0


def test_later_kernels_do_not_wait_for_a_host_copy_on_a_roomy_gpu(monkeypatch):
    memory, state, copy = staging.StagingBuffers(), torch.zeros(1 << 20, device="cuda"), torch.Tensor.copy_

    def slowly(*arguments, **options):
        torch.cuda._sleep(2_000_000_000)  # cycles: longer than other processes on this GPU could hold up the rest
        return copy(*arguments, **options)

    monkeypatch.setattr(torch.Tensor, "copy_", slowly)
    memory.take(state)
    torch.cuda.current_stream().synchronize()
    assert not staging._download_stream(state.device).query()
    memory.wait()


@pytest.mark.ray
@pytest.mark.parametrize("cluster", [{}, {"workers": 2, "gpus": 0.5}], ids=["nccl", "a shared gpu"])
def test_ray_workers_train_on_the_gpu(tmp_path, cluster):
    pytest.importorskip("ray")
    project, net, loss = ragged(tmp_path, cluster=cluster)
    done = project.run()
    assert done.returncode == 0 and "(cuda)" in done.stdout, done.stdout + done.stderr
    torch.testing.assert_close(project.open().weights("latest"), plain_pytorch(net, loss)[0], rtol=0, atol=1e-5)


class Hungry(distrain.Task):
    """Takes 256 MiB for each row."""

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(()))

    def loss(self, batch, ctx):
        torch.empty(len(batch["v"]), 256 << 20, dtype=torch.uint8, device=self.w.device)
        return {"loss": self.w * batch["v"].float().mean(), "rows": distrain.Mean(len(batch["v"]), 1)}


def allow_4_gib():
    torch.cuda.set_per_process_memory_fraction((4 << 30) / torch.cuda.mem_get_info()[1])


def test_auto_finds_the_micro_batch_that_fits_and_a_resume_keeps_it(tmp_path):
    project = Project(
        tmp_path, task="test_cuda:Hungry", data={"train": "t.parquet"}, batch_size=64, micro_batch_size="auto"
    )
    finish(project.table(v=[1] * 64), ON_GPU, "epochs=1", ranks=1, before=allow_4_gib)
    run = finish(project, ON_GPU, "epochs=2", ranks=1)
    assert (series(run, "rows"), run.config.micro_batch_size) == ([(1, 8), (2, 8)], 8)
