"""GPT-2 small in bf16 beside a bare loop: with the defaults, with `compile`, or with `exact`."""

from functools import partial

import loops
import torch
from cases import Case, Model
from part import Part
from timing import GPT2, Entrant, case_of, halved, take_turns, with_distrain

COLUMNS = ["GPT-2 small", "A step", "Over the bare loop", "Tokens a second", "MFU", "Peak memory", "Rounds"]
MOST_ROUNDS = {"defaults": 3, "compile": 2, "exact": 1}

# Dense bf16, by the makers' data sheets. The first that is in the GPU's name counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


class Compiled(Case):
    """Compiled within DDP, as distrain's task is."""

    def build(self) -> Model:
        model = super().build()
        model.compile()
        return model


def flops_per_token(words: int, length: int, width: int, layers: int) -> int:
    """Forward and backward, as the PaLM paper counts them: 6 for each weight of a matrix product, and attention."""
    return 6 * (12 * layers * width**2 + words * width) + 12 * layers * width * length


def peak_tflops(part: Part) -> float:
    """0 if it is not known."""
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    return part.peak_tflops or next((rate for kind, rate in PEAK_TFLOPS.items() if kind in name), 0)


def entrants_of(part: Part) -> dict[str, Entrant]:
    """The first is the peer."""
    case = case_of(GPT2, part)
    brief = case._replace(warm_up=max(case.warm_up // 5, 1))  # a bare loop's steps are all alike

    def distrain_on(own: Case, **settings: object) -> Entrant:
        return Entrant(own, partial(with_distrain, part, settings))

    if part.name == "defaults":
        return {"A bare DDP loop": Entrant(brief, loops.bare), "distrain": distrain_on(case)}
    if part.name == "compile":
        return {
            "A bare loop, compiled": Entrant(Compiled(*brief), loops.bare),
            "`compile`": distrain_on(case, compile=True),
        }
    return {
        "The bare loop again": Entrant(brief, loops.bare),
        "`exact`, with one micro-batch": distrain_on(case, exact=True, micro_batch_size=case.rows),
        "`exact`, with its default of eight": distrain_on(halved(case, part), exact=True),
    }


def figures(entrant: Entrant, peer: Entrant, peak: float) -> list[str]:
    if entrant.excuse:
        return [entrant.excuse]
    shape = entrant.case.shape
    tokens = entrant.case.rows * shape["length"] / entrant.median
    return [
        f"{entrant.median * 1e3:.1f} ms",
        "" if entrant is peer else entrant.over(peer),
        f"{tokens:,.0f}",
        f"{tokens * flops_per_token(**shape) / (peak * 1e12):.1%}" if peak else "Needs `--peak-tflops`",
        f"{entrant.peak_bytes / 1e9:.1f} GB",
        str(len(entrant.step_seconds)),
    ]


def main() -> None:
    part = Part.begin()
    entrants, peak = entrants_of(part), peak_tflops(part)
    peer = next(iter(entrants.values()))

    def show() -> None:
        part.write_table(COLUMNS, ([name, *figures(each, peer, peak)] for name, each in entrants.items()))

    take_turns(part, entrants, MOST_ROUNDS[part.name], show)


if __name__ == "__main__":
    main()
