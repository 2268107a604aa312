"""Optional packages, and what to say when one is missing."""

from importlib.util import find_spec

from distrain.errors import InputError

# By extra: the module that shows it to be installed, and the packages that the extra stands for.
_EXTRAS = {
    "hf": ("peft", "transformers peft"),
    "jobs": ("aiohttp", "'ray[default]'"),
    "optuna": ("optuna", "optuna"),
    "plots": ("matplotlib", "matplotlib"),
    "tensorboard": ("tensorboard", "tensorboard"),
    "wandb": ("wandb", "wandb"),
    "mlflow": ("mlflow", "mlflow-skinny sqlalchemy alembic"),
}


def require(extra: str, purpose: str) -> None:
    """Does not import it, which may take seconds."""
    module, packages = _EXTRAS[extra]
    found = find_spec(module)
    if not found or not found.origin:  # a folder of logs named wandb passes for a namespace package
        raise InputError(
            f"{purpose} needs {module}, which is not installed; run `pip install {packages}`, "
            f'or `pip install ".[{extra}]"` in a clone of distrain'
        )
