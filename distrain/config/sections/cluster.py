"""The `cluster` section."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from distrain.config.decoding import PathOrUrl, read_value
from distrain.config.schema import ByName, Integer, ListOf, Place, Reader, Section, setting
from distrain.config.units import Duration


def _read_workers(value: Any, place: Place) -> int | list[int]:
    if not isinstance(value, list | tuple):
        if read_value(Integer, value, place) < 0:
            place.fail(f"it is {value}; it must be at least 0")
        return int(value)
    bounds = [read_value(Integer, bound, place) for bound in value]
    if len(bounds) != 2 or not 1 <= bounds[0] <= bounds[1]:
        place.fail(f"it is {bounds}; a range is [min, max], with 1 <= min <= max")
    return bounds


Workers = Annotated[int | list[int], Reader(_read_workers, "integer or [min, max]")]


@dataclass(frozen=True, kw_only=True)
class Cluster(Section):
    workers: Workers | None = setting(
        None,
        doc="Ray Train workers; default one per GPU, or 1. A range is elastic. 0 trains in this process, without Ray.",
    )
    spares: Integer = setting(
        0, at_least=0, doc="More workers that are kept ready, with the task built, to take a lost one's place at once."
    )
    address: str | None = setting(
        None, doc="A running Ray cluster, such as `auto`; default `RAY_ADDRESS`, or else an embedded Ray."
    )
    gpus: float | None = setting(
        None, at_least=0, doc="GPUs per worker, at most 1; default 1 if the cluster has any. 0 trains on the CPU."
    )
    cpus: float = setting(1.0, at_least=0, doc="CPUs reserved per worker.")
    accelerator: str | None = setting(None, doc="A Ray accelerator type, such as `A100`, that workers must have.")
    resources: ByName[float] = setting(dict, doc="Custom Ray resources per worker.")
    placement: Literal["pack", "spread", "strict_pack", "strict_spread"] = setting(
        "pack", doc="Whether workers go on few hosts or on many; `strict_` makes that a requirement."
    )
    include: ListOf[PathOrUrl] = setting(
        list,
        doc="Files, folders or globs to send to the hosts, besides the code and the inputs that the config names.",
    )
    wait: Duration | None = setting(
        None, doc="How long to wait for room; default 15min, or not at all for what the cluster could never hold."
    )
    max_failures: Integer = setting(
        3, at_least=0, doc="Failures to recover from in a row with no progress between them."
    )
    hang_timeout: Duration = setting(
        Duration(600), doc="Replace a worker that lives but holds the run up this long, counted from the first step."
    )

    def check(self, place: Place) -> None:
        if self.gpus is not None and self.gpus > 1:
            (place / "gpus").fail(f"it is {self.gpus:g}, but a worker drives one GPU; raise cluster.workers instead")
        if not self.cpus and not self.gpus:
            (place / "cpus").fail("a worker must reserve some CPU or GPU")
        for name, amount in self.resources.items():
            if name in ("CPU", "GPU"):
                (place / "resources" / name).fail(f"use cluster.{name.lower()}s for this")
            if amount <= 0:
                (place / "resources" / name).fail(f"it is {amount:g}; it must be more than 0")
        if self.address and self.address.startswith(("http://", "https://", "ray://")):
            (place / "address").fail("expected HOST:PORT or auto; to use a dashboard's URL, run `distrain submit`")

    @property
    def places(self) -> int:
        """The most workers and spares, on a host with no GPU."""
        return (self.bounds[1] if self.bounds else 1) + self.spares

    @property
    def bounds(self) -> tuple[int, int] | None:
        """The fewest and the most workers; None if that depends on the cluster's GPUs."""
        if isinstance(self.workers, list):
            return self.workers[0], self.workers[1]
        return None if self.workers is None else (self.workers, self.workers)
