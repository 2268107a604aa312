"""All that can be known to be wrong before anything starts."""

from distrain import data, trackers
from distrain.checkpoint import store
from distrain.config.loading import map_uses
from distrain.config.references import Use
from distrain.config.sections.run import Config
from distrain.data.loading.functions import check_function
from distrain.errors import InputError
from distrain.hub.records import check_skips_copy
from distrain.launch.given_objects import check_objects
from distrain.results.init_from import check_init_from
from distrain.runs import identity
from distrain.runs.branching.trunk import trunk_folder
from distrain.runs.owner import OwnedRun
from distrain.schedule.plan import Extent
from distrain.storage import Location
from distrain.task import Callback, Task


def check_code(config: Config) -> Config:
    """Imports the user's code and checks its arguments. In the result, those annotated `Path` are absolute."""
    fed = config.optimizer_makers

    def checked(use: Use) -> Use:
        if any(use is each for each in config.data.functions):
            return check_function(use)
        return use.checked(supplied=any(use is each for each in fed))  # the parameters, or the optimizer

    config = map_uses(config, checked)
    check_objects(config)
    _check_class(config.task, Task)
    if lacks_method(config.task, "loss"):
        config.task.place.fail(f"{config.task.name} has no loss method; add `def loss(self, batch, ctx)`")
    for callback in config.callbacks:
        _check_class(callback, Callback)
    return config


def lacks_method(task: Use, name: str) -> bool:
    """Whether it has only `Task`'s own. Of a function that builds a task, this is not known."""
    found = task.load()
    return getattr(type(found) if task.given else found, name, None) is getattr(Task, name)


def _check_class(use: Use, base: type) -> None:
    """What a function returns is checked when it has been called."""
    found = use.load()
    if isinstance(found, type) and not issubclass(found, base):
        (use.place / "use").fail(f"{use.name} must be a subclass of distrain.{base.__name__}")


def check(config: Config) -> Config:
    config = check_code(config)
    trackers.check(config)
    data.inspect(config)
    if copy := config.spike.skips_copy:
        check_skips_copy(Location(copy), Location(str(config.dir)))
    if config.branch_from:
        trunk_folder(config)
    elif config.init_from and not store.folders(Location(str(config.dir))):
        check_init_from(config.init_from)
    return config


def survey(config: Config, cache: Location) -> tuple[Extent, dict[str, str]]:
    """Of prepared data: the training set's extent, and each set's fingerprint by its setting."""
    return data.open_train(config, cache).extent, data.fingerprints(config, cache)


def is_other_data(trunks: dict[str, str] | None, present: dict[str, str]) -> bool:
    """Whether a branch's training rows, or their order, differ from those that its trunk's fingerprints stand for."""
    training = {key: value for key, value in present.items() if key.startswith("data.train")}
    return trunks is None or any(data.change_in(trunks.get(key, ""), value) for key, value in training.items())


def compare_data(run: OwnedRun, present: dict[str, str]) -> dict[str, str]:
    """Refuses data that is not the run's. Returns the fingerprints for the run to keep."""
    held_out = run.evaluating and run.evaluating.held_out
    if held_out and data.change_in(held_out, present.get("data.valid", "")):
        raise InputError(
            "data.valid: these are not the rows that the run held out, so it may have trained on them. "
            "Restore data.train and its settings, or say what to evaluate on, with --data"
        )
    if run.at_fork and any(data.change_in(old, present.get(key, "")) for key, old in run.at_fork.held_out.items()):
        raise InputError(
            "data.valid: of this data, the fraction holds out other rows than it did in the trunk, which may have "
            "trained on them. Give the branch a table to validate on, as in data.valid=valid.parquet, or "
            "data.valid=null"
        )
    if not run.checkpoint or (stored := run.fingerprints) is None:
        return present
    used = [key for key in present if run.checkpoint.manifest.position.validated or key.startswith("data.train")]
    changes = {key: data.change_in(stored.get(key, ""), present[key]) for key in used}
    for key in data.read_otherwise(run.trained_under or run.config, run.config, run.cache):
        if key in changes:
            changes[key] = "its files give other rows under the new data.csv, data.dtypes or data.fill"
    if problems := [f"{key}: the data is not what the run was trained with: {x}" for key, x in changes.items() if x]:
        raise identity.refusal(run.folder, "run", problems)
    return present | {key: data.to_keep(stored[key], present[key]) for key in used}
