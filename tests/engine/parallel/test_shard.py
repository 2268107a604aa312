"""A sharded model trains as the whole one does, or is refused by name."""

import json
import mmap
from pathlib import Path

import pytest
import torch
from forks import launch
from kit import assert_same_run, series
from layoutkit import Contrastive, Language, batch_of, be_impatient, language, mean_of, plain_loop, together, use
from shardkit import Heads, KeepsFirst, Meddler, Medley, Prototypes, Writing, dropping
from torch import nn

import distrain
from distrain.checkpoint.file_backed import large_tensors_in_files
from distrain.config.schema import Place
from distrain.engine.model.recompute import recompute_blocks
from distrain.engine.parallel.blocks import find_blocks, untied
from distrain.engine.parallel.sharding.sharded_model import prepare_modules


class Unshardable(Language):
    def __init__(self, how: str = ""):
        super().__init__(how)
        if how == "flat":
            self.blocks = self.blocks[0]
        if how == "kept":
            self.penalised = {"gates": [self.blocks[0].gate.weight]}
        if how == "mixed":
            self.blocks[1].out.double()
        if how == "max_norm":
            self.embed.max_norm = 1.0

    def loss(self, batch, ctx):
        if "skipping" in self.how:
            h = self.embed(batch["tokens"][:, :1])
            return self.blocks[int(batch["id"][0]) // 8 % 2](h, h).mean()
        errors, real, h = self.errors(batch)
        total = errors[real].sum()
        if "penalty" in self.how:
            total = total + self.blocks[0].gate.weight.square().sum()
        if "outside" in self.how:
            total = total + (h @ self.blocks[0].gate.weight).sum()
        if "gradient" in self.how:
            total = total + torch.autograd.grad(total, self.embed.weight, create_graph=True)[0].square().sum()
        return distrain.Mean(total, real.sum())


class PlainMean(Language):
    def loss(self, batch, ctx):
        errors, real, _ = self.errors(batch)
        return errors[real].mean()


class Normalising(torch.optim.Optimizer):
    """Like many written for fused kernels, it goes around the DTensor."""

    def __init__(self, params, lr=0.01, by_piece=False):
        super().__init__(params, {"lr": lr, "by_piece": by_piece})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                gradient = each.grad
                if group["by_piece"] and hasattr(each, "to_local"):
                    each, gradient = each.to_local(), gradient.to_local()
                each.sub_(gradient / gradient.square().sum().sqrt() * group["lr"])


class Held(distrain.Callback):
    def on_end(self, state):
        weight = state.task.blocks[0].gate.weight
        moments = state.optimizers["optimizer"].state[weight]["momentum_buffer"]
        shapes = [list(each.to_local().shape) for each in (weight, weight.grad, moments)]
        (Path(state.dir).parent / f"held-{state.rank}").write_text(json.dumps(shapes))


class FailsOnOne(distrain.Callback):
    def on_validation(self, state, metrics):
        h = torch.zeros(1, 1, 10 + (state.rank == 1))
        for block in state.task.blocks:
            block(h, h)


def unshardable(how):
    return {"kind": Unshardable, "how": how}


def meddler(how):
    return {"callbacks": [use(Meddler, how=how)]}


DROPPING = {"train": "t.parquet", "valid": "v.parquet", "shuffle": False, "transform": use(dropping)}
BUDGET = {"data": {"train": "t.parquet", "valid": "v.parquet"}, "batch_size": {"total": 40, "of": "tokens"}}
EXACT = {
    "medley": {"kind": Medley, "micro_batch_size": 6, "steps": 3, "callbacks": [use(KeepsFirst)]},
    "dropped": {"kind": Contrastive, "how": "noisy", "micro_batch_size": 2, "data": DROPPING, "steps": 1},
    "budget": {"kind": Contrastive, "micro_batch_size": 15, "steps": 2, **BUDGET},
}
TRAINED = {
    "plain": {"how": "hooked hollow", "micro_batch_size": 3, "recompute": True, "callbacks": [use(Held)]},
    "named": {"how": "sometimes", "micro_batch_size": 16, "shard": ["blocks.*.gate", "head"]},
    "normalising": {"optimizer": use(Normalising)},
}
REFUSED = {
    "flat": (unshardable("flat"), "InputError: .*shard: the task has no blocks"),
    "misnamed": ({"shard": "block.*"}, r"block\.\* matches no module; did you mean blocks"),
    "kept": (unshardable("kept"), "penalised keeps the parameter blocks.0.gate.weight"),
    "mixed": (unshardable("mixed"), "blocks.1 trains weights in float32 and float64"),
    "max_norm": (unshardable("max_norm"), "embed has max_norm"),
    "optimizer": ({"optimizer": use(Normalising, by_piece=True)}, "Normalising takes another step on a sharded"),
    "fused": ({"exact": True, "optimizer": {"use": "torch.optim:Adam", "fused": True}}, "leave `fused` out"),
    "split": ({"kind": PlainMean}, "the loss depends on how a step is split.*\n?.*Return distrain.Mean"),
    "penalty": (unshardable("penalty"), "uses a block's weights outside that block's forward"),
    "outside": (unshardable("outside"), "uses a block's weights outside that block's forward"),
    "gradient": (unshardable("gradient"), "differentiates through a block by itself"),
    "skipping": (unshardable("skipping"), "the workers' blocks differ: one went on to blocks.[01], and another to"),
    "callback": ({"callbacks": [use(FailsOnOne)]}, "worker 1(.|\n)*cannot be multiplied"),
    "heads": ({"kind": Heads}, "one went on to the backward pass of blocks.[01], and another to the backward pass of"),
    "prototypes": ({"kind": Prototypes}, "a Whole's function uses a block"),
    "renormed": ({"kind": Writing, "how": "assigns"}, "the forward pass writes to blocks.1.gate.weight"),
    "clamped": ({"kind": Writing, "how": "clamps"}, "the forward pass writes to blocks.1.gate.weight"),
    "assigns": (meddler("assigns"), "`.data = ...` does not reach a sharded tensor"),
    "copies": (meddler("copies"), "a sharded model cannot be copied"),
    "prunes": (meddler("prunes"), "a callback replaced embed.weight"),
    "hooks": (meddler("hooks"), "a callback put a hook on the gradient of blocks.0.gate.weight"),
    "saves": (meddler("saves"), "pickled, with only one worker's rows"),
    "differentiates": (meddler("differentiates"), "a callback or a validation differentiates through a block"),
}


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    top = tmp_path_factory.mktemp("shard")
    cases = TRAINED | {name: settings for name, (settings, _) in REFUSED.items()}
    cases |= {name: settings | {"exact": True} for name, settings in EXACT.items()}
    cases["recomputed"] = cases["medley"] | {"recompute": True}
    jobs = {name: (language(top / name, **{"shard": True} | settings),) for name, settings in cases.items()}
    return {name: project for name, (project,) in jobs.items()}, together(2, jobs)


@pytest.mark.processes
@pytest.mark.parametrize("name", ["plain", "named"])
def test_a_sharded_run_equals_plain_pytorch(on_two, name):
    projects, errors = on_two
    assert errors[name] is None
    run, (task, losses) = projects[name].open(), plain_loop(Language(TRAINED[name]["how"]))
    torch.testing.assert_close(run.weights("latest"), dict(task.state_dict()), rtol=0, atol=1e-5)
    assert [loss for _, loss in series(run)] == pytest.approx(losses, rel=1e-5)
    assert series(run, phase="valid")[-1][1] == pytest.approx(mean_of(task.loss(batch_of(range(11)), None)).item())


@pytest.mark.processes
@pytest.mark.parametrize("name", EXACT)
def test_other_peoples_habits_give_the_bits_of_one_process(on_two, name, tmp_path):
    projects, errors = on_two
    alone = language(tmp_path / "exact", exact=True, **EXACT[name])
    alone.train()
    for job in [name, "recomputed"] if name == "medley" else [name]:
        assert errors[job] is None
        assert_same_run(projects[job].open(), alone.open())
        written = [{f.name: f.read_text() for f in each.dir.glob("outputs/*")} for each in (projects[job], alone)]
        assert written[0] == written[1] and bool(written[0]) == (name == "medley")


def test_exact_and_recompute_leave_a_block_its_callers_list(tmp_path):
    settings = {"kind": Medley, "steps": 2, "micro_batch_size": 16}
    plain = language(tmp_path / "plain", **settings).train()
    other = language(tmp_path / "other", exact=True, recompute=True, **settings).train()
    torch.testing.assert_close(other.weights("latest"), plain.weights("latest"))


def test_metrics_go_to_the_device_and_leave_the_weights_for_fsdp_to_move():
    task = Language("metered")
    prepare_modules(task, torch.device("meta"))
    assert task.spread.total.is_meta and all(each.is_cpu for each in task.parameters())


@pytest.mark.processes
def test_each_worker_holds_its_rows_only(on_two):
    for rank in range(2):
        assert json.loads((on_two[0]["plain"].folder / f"held-{rank}").read_text()) == [[5, 10]] * 3


@pytest.mark.processes
def test_another_librarys_optimizer_trains_if_it_is_right_on_shards(on_two, tmp_path):
    whole = language(tmp_path, **TRAINED["normalising"]).train()
    assert on_two[1]["normalising"] is None
    torch.testing.assert_close(on_two[0]["normalising"].open().weights("latest"), whole.weights("latest"))


@pytest.mark.processes
@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_work_is_refused_by_name(on_two, name):
    with pytest.raises(Exception, match=REFUSED[name][1]):
        raise Exception(on_two[1][name])
    assert name != "callback" or on_two[0][name].open().latest.step == 3


@pytest.mark.processes
def test_a_worker_that_leaves_the_others_order_later_ends_the_run(tmp_path):
    started = launch(language(tmp_path, LateSkipper, shard=True), ranks=2, before=be_impatient)
    assert all(started.wait()) and "blocks differ: one went on to blocks.2, and another to blocks.1" in started.output


class LateSkipper(Language):
    def loss(self, batch, ctx):
        h = self.embed(batch["tokens"][:, :1])
        for number, block in enumerate(self.blocks):
            h = h if number == 1 and 24 in batch["id"] else block(h, h)
        return h.mean()


def test_in_one_process_shard_does_nothing(tmp_path):
    runs = [language(tmp_path / str(shard), shard=shard).train() for shard in (False, True)]
    torch.testing.assert_close(*(run.weights("latest") for run in runs), rtol=0, atol=0)


def test_the_usual_blocks_and_those_that_patterns_name():
    task = nn.Module()
    task.pairs = nn.ModuleList(nn.ModuleList([nn.Linear(2, 2), nn.ReLU()]) for _ in range(2))
    task.hub = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.GRUCell(2, 2), nn.GRUCell(2, 2)))
    task.hub._no_split_modules = ["GRUCell"]

    def paths(module, setting=True):
        return list(untied(module, find_blocks(module, setting, Place("shard"))))

    assert paths(task) == ["pairs.0.0", "pairs.1.0", "hub.1.0", "hub.1.1"]
    assert paths(task, ["pairs", "hub*"]) == ["pairs.0.0", "pairs.1.0", "hub"]
    assert paths(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))) == ["0", "2"]
    task.pairs[1][0].weight = task.hub[0].weight
    assert paths(task) == ["pairs.0.0", "hub.1.0", "hub.1.1"]


def test_a_model_built_in_files_has_the_same_weights_and_no_memory_of_its_own():
    def build():
        torch.manual_seed(0)
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 2, batch_first=True), 2).double()

    with large_tensors_in_files():
        backed = build()
    torch.testing.assert_close(backed.state_dict(), build().state_dict(), rtol=0, atol=0)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "distrain-weights-" in line]
    assert all(line.endswith("(deleted)") for line in lines)
    starts = {int(line.partition("-")[0], 16) for line in lines}
    assert starts == {each.data_ptr() for each in backed.parameters() if each.nbytes > 100 * mmap.PAGESIZE}


def test_recompute_keeps_fewer_activations_and_changes_no_bit(tmp_path):
    runs = [language(tmp_path / str(each), how="noisy", recompute=each).train() for each in (False, True)]
    torch.testing.assert_close(*(run.weights("latest") for run in runs), rtol=0, atol=0)

    def kept(task):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.numel()), lambda _: None):
            task.hidden(batch_of(range(8))["tokens"])
        return sum(saved)

    task = Language()
    before = kept(task)
    recompute_blocks(task, True)
    assert kept(task) < before / 3


@pytest.mark.slow
def test_recompute_works_with_a_hugging_face_models_cache():
    import transformers

    shape = {"vocab_size": 23, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **shape))
    tokens = batch_of(range(4))["tokens"]

    def gradients():
        return torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters()))

    plain = gradients()
    recompute_blocks(model, True)
    torch.testing.assert_close(gradients(), plain, rtol=0, atol=0)
