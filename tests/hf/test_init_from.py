"""`init_from: {module: path}` fills one module from a bare model's weights."""

import pytest
import torch
import transformers
from hfkit import save_model
from kit import Project
from safetensors.torch import save_file

import distrain

TASK = """
import torch, transformers, distrain

class Two(distrain.Task):
    def __init__(self, width: int = 16):
        super().__init__()
        sizes = dict(vocab_size=33, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
        self.encoder = transformers.BertModel(transformers.BertConfig(hidden_size=width, **sizes))
        self.head = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.Linear(2, 1))

    def loss(self, batch, ctx):
        return self.head(batch["v"][:, None]).mean()
"""


@pytest.fixture
def project(tmp_path):
    """It learns nothing, so its last weights are its first."""
    (tmp_path / "tasks.py").write_text(TASK)
    data, still = {"train": "t.parquet", "valid": "t.parquet"}, {"use": "torch.optim:SGD", "lr": 0}
    settings = {"data": data, "optimizer": still, "steps": 1, "batch_size": 1, "freeze": ["encoder"]}
    save_model(tmp_path / "bert", "bert")
    return Project(tmp_path, task="tasks.py:Two", init_from={"encoder": "bert"}, **settings).table(v=[1.0])


def test_modules_are_filled_from_a_folder_a_file_shards_or_another_run(project, tmp_path):
    run = project.train()
    expected = transformers.BertForMaskedLM.from_pretrained(tmp_path / "bert").bert.state_dict()
    filled = {name: each for name, each in run.task().encoder.state_dict().items() if "pooler" not in name}
    torch.testing.assert_close(filled, expected, rtol=0, atol=0)
    assert project.train("steps=2").step == 2

    head = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.Linear(2, 1)).state_dict()
    save_file(head, tmp_path / "head.safetensors")
    (shards := tmp_path / "shards").mkdir()
    for name in head:
        save_file({name: head[name]}, shards / name)
    (shards / "model.safetensors.index.json").write_text(str({"weight_map": {n: n for n in head}}).replace("'", '"'))
    for seed, source in enumerate((tmp_path / "head.safetensors", shards), 1):
        sources = [f"init_from.head={source}", f"init_from.encoder={run.dir}"]
        task = project.train(*sources, f"seed={seed}", f"dir={tmp_path}/{seed}").task()
        torch.testing.assert_close(task.head.state_dict(), head, rtol=0, atol=0)
        torch.testing.assert_close(task.encoder.state_dict(), run.task().encoder.state_dict(), rtol=0, atol=0)

    with pytest.raises(distrain.InputError, match="a whole task"):
        distrain.evaluate(run.dir, [f"init_from.head={shards}"])


def test_weights_that_do_not_fit_are_refused(project, tmp_path):
    save_file({"0.weight": torch.ones(2, 1)}, file := tmp_path / "part.safetensors")
    (tmp_path / "pickled").mkdir()
    (tmp_path / "pickled/pytorch_model.bin").touch()
    mistakes = {
        "task.width=8": "do not fit the BertModel",
        f"init_from.encoder={save_model(tmp_path / 'gpt2', 'gpt2')}": "do not fit the BertModel",
        f"init_from.haed={file}": "did you mean head",
        f"init_from.head={file}": "it lacks 0.bias",
        f"init_from={file}": r"as in init_from: \{head: ",
        f"init_from.head={tmp_path}/pickled": "pickled weights are not read",
    }
    for override, message in mistakes.items():
        with pytest.raises(distrain.InputError, match=message):
            project.train(override)
