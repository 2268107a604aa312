import dataclasses
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import distrain
from distrain.config import text
from distrain.config.changes import differences, may_change
from distrain.config.loading import load_config, storable
from distrain.config.references import Use
from distrain.config.schema import Place

LEAST = (
    "task: t.py:T\ndata: {train: t.parquet}\nbatch_size: 4\nepochs: 1\noptimizer: {use: 'torch.optim:SGD', lr: 1e-3}\n"
)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/run.yaml").write_text(LEAST)
    return tmp_path / "project/run.yaml"


def test_an_exponent_is_a_number_everywhere_unless_quoted(file):
    overrides = ["clip=1e-3", "task.inner={eps: [1e-3]}", "task.name='1e3'", "tune.space={clip: {uniform: [1e-3, 1]}}"]
    config = load_config(file, overrides)
    assert config.optimizer.maker.args["lr"] == config.clip == config.tune.space["clip"].values[0] == 0.001
    assert config.task.args == {"inner": {"eps": [0.001]}, "name": "1e3"}
    assert text.parse(text.dump(storable(config)), "")["task"]["name"] == "1e3"


def test_paths_start_from_the_file_or_from_where_they_were_typed(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config("project/run.yaml", ["data.valid=v.parquet"])
    assert (config.data.train, config.task.use) == (f"{file.parent}/t.parquet", f"{file.parent}/t.py:T")
    assert (config.data.valid, config.dir) == (f"{tmp_path}/v.parquet", f"{tmp_path}/runs/run")


def test_one_typed_path_in_a_list_still_starts_from_here_when_a_trial_reads_it_again(file, tmp_path, monkeypatch):
    def task(files: list[Path]):
        return files

    monkeypatch.chdir(tmp_path)
    use = Use.read({"use": task, "files": ["a", "b"]}, Place("task", base=file.parent, overridden=("task.files.1",)))
    again = Use.read(use.with_outside_paths().as_plain(), Place("task", base=file.parent))
    assert again.checked().build() == [file.parent / "a", tmp_path / "b"]


def test_overrides_reach_into_short_forms_lists_and_schedules(file):
    overrides = ["task.width=3", "optimizer.lr={cosine: [1, 0]}", "optimizer.lr.cosine.1=0.5", "accumulate=2"]
    config = load_config(file, [*overrides, "accumulate.4=8", "checkpoint.every=1h30min"])
    assert (config.task.args, config.optimizer.maker.args["lr"].last) == ({"width": 3}, 0.5)
    assert (config.accumulate, config.checkpoint.every) == ({0: 2, 4: 8}, 5400.0)


def test_a_typed_config_is_checked_like_a_file_and_the_callers_mapping_is_left_alone(file):
    schedule = {3: 2}
    config = distrain.Config(task="t.py:T", data={"train": "t"}, batch_size=2, steps=3, accumulate=schedule)
    with pytest.raises(distrain.InputError, match="optimizer"):
        load_config(config)
    loaded = load_config(dataclasses.replace(config, optimizer="torch.optim:SGD"), {"accumulate.5": 4})
    assert (loaded.accumulate, schedule) == ({3: 2, 5: 4}, {3: 2})
    assert load_config(loaded) == loaded


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batch_sise=4", "batch_sise: there is no such setting; did you mean batch_size?"),
        ("accumulate={4: 0}", "accumulate: the factor for epoch 4 is 0; it must be at least 1"),
        ("batch_size=true", "batch_size: expected a whole number, not true"),
        ("batch_size=0", "at least 1"),
        ("epochs=null", "give `epochs` or `steps`"),
        ("precision=fp8", "precision: it is the text 'fp8'"),
        ("optimizer.lr={cosin: [1, 0]}", "did you mean cosine?"),
        ("optimizer.lr={linear: 1}", "expected [first, last]"),
        ("params.lr=1", "params.lr: distrain logs a value of its own"),
        ("spike.rtol=3", "spike.rule: running_mean"),
        ("validate.patience=3", "add data.valid"),
        ("cluster.workers=[3, 2]", "1 <= min <= max"),
        ("time_limit=soon", "a time such as 90s"),
        ("dir=s3://key:secret@bucket/run", "holds a secret"),
        ("dir=s3://key:se/cret@bucket/run", "holds a secret"),
        ("dir=s3://key:12/secret@bucket/run", "holds a secret"),
        ("dir=abfs+https://key:secret@box/run", "holds a secret"),
        ("dir=abfs://box@me.dfs.core.windows.net/run?sv=1&sig=x", "holds a secret"),
        ("task=Digits", "expected file.py:name or module:name"),
        ("tune.space={seed: [1, 2]}", "such as {grid: [1, 2]}"),
        ("tune.space={clip: {loguniform: [0, 1]}}", "0 < low < high"),
        ("seed", "KEY=VALUE"),
        ("seed=[1", "seed: expected ',' or ']'"),
    ],
)
def test_a_mistake_is_named_with_its_fix(file, override, message):
    with pytest.raises(distrain.InputError) as caught:
        load_config(file, [override])
    assert message in str(caught.value) and "secret@" not in str(caught.value)


@pytest.mark.parametrize("url", ["hdfs://nn:8020/user/me@corp/run", "abfs://box@me.dfs.core.windows.net/12:30@x"])
def test_an_at_sign_alone_is_no_secret(file, url):
    assert load_config(file, {"dir": url}).dir == url


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LEAST + "epochs: 2\n", "line 6: epochs is given twice"),
        (LEAST + "log:\n\tevery: 2\n", "indent with spaces"),
        (LEAST + 'dir: "C:\\Users\\me"\n', "single quotes"),
        (LEAST + "seed: !!python/object/apply:os.getpid []\n", "could not determine a constructor"),
        (LEAST + "seed: " + "[" * 5000, "nested more than 32 deep"),
        (LEAST + "seed: &a [*a]", "nested more than 32 deep"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "100,000 values"),
        ("#" * 1_000_001, "at most 1,000,000 bytes"),
        ("", "a mapping of settings, not null"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused(file, content, message):
    file.write_text(content)
    with pytest.raises(distrain.InputError, match=r"run\.yaml") as caught:
        load_config(file)
    assert message in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(file, encoding):
    content = LEAST + "dir: résumé  \t\n"
    file.write_bytes(content.replace("\n", "\r\n").encode(encoding))
    assert load_config(file).dir == f"{file.parent}/résumé"


@pytest.mark.parametrize("content", ["dir: données\n".encode("cp1252"), "dir: données # ".encode() + b"\x92\n"])
def test_a_file_that_is_not_utf_8_is_refused_and_not_guessed_at(file, content):
    file.write_bytes(LEAST.encode() + content)
    with pytest.raises(
        distrain.InputError, match=rf"run\.yaml: line {LEAST.count(chr(10)) + 1}: .*save the file as UTF-8"
    ):
        load_config(file)
    file.write_text(LEAST + "dir:\u00a0données\n", "utf-8")
    assert load_config(file).dir == f"{file.parent}/données"


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
tricky = st.sampled_from(["1e3", "010", "no", "1:30", "2024-01-01", "~", "0x1f", "1_0", ".5"])


@given(st.recursive(scalars | tricky, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8))
def test_what_is_stored_reads_back_the_same_here_and_in_pyyaml(value):
    stored = text.dump({"value": value})
    assert text.parse(stored, "") == yaml.safe_load(stored) == {"value": value}


def test_only_the_declared_settings_may_change(file):
    free = ["epochs=2", "steps=9", "cluster.workers=3", "log.every=1", "checkpoint.keep=1", "spike.action=warn"]
    free += ["data.loaders=2", "micro_batch_size=1"]
    fixed = ["seed=1", "batch_size=2", "optimizer.lr=1", "accumulate=2", "task.width=1", "data.shuffle=false"]
    for override in [*free, *fixed]:
        [change] = differences(storable(load_config(file)), storable(load_config(file, [override])))
        assert may_change(change.key) == (override in free)
    assert not list(differences(storable(load_config(file)), storable(load_config(file, ["accumulate={0: 1}"]))))


def test_a_null_argument_is_not_one_that_is_left_to_its_default(file):
    absent, null = (storable(load_config(file, given)) for given in ([], ["task.scale=null"]))
    changes = [*differences(absent, null), *differences(null, absent), *differences(null, null)]
    assert list(map(str, changes)) == ["task.scale: unset -> null", "task.scale: null -> unset"]
