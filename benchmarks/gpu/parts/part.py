"""What the script of each part is told, and how it hands in its table."""

import argparse
import faulthandler
import signal
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Part:
    """It is killed at its `deadline`, so it writes its `table` anew after each result."""

    name: str
    table: Path
    deadline: float
    peak_tflops: float
    cpu: bool

    @classmethod
    def begin(cls) -> "Part":
        faulthandler.register(signal.SIGUSR1)  # which comes just before the end
        parser = argparse.ArgumentParser()
        parser.add_argument("name")
        parser.add_argument("--table", type=Path, required=True)
        parser.add_argument("--deadline", type=float, required=True)
        parser.add_argument("--peak-tflops", type=float, required=True)
        parser.add_argument("--cpu", action="store_true")
        return cls(**vars(parser.parse_args()))

    @property
    def scratch(self) -> Path:
        return self.table.parent

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.time()

    def write(self, markdown: str) -> None:
        draft = self.table.with_suffix(".draft")
        draft.write_text(markdown)
        draft.replace(self.table)

    def write_table(self, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """A short row is filled up with empty cells."""
        lines = [_line(columns), "|---" * len(columns) + "|"]
        lines += [_line([*row, *[""] * (len(columns) - len(row))]) for row in rows]
        self.write("\n".join(lines))


def _line(cells: Sequence[str]) -> str:
    return "| " + " | ".join(" ".join(cell.replace("|", "/").split()) for cell in cells) + " |"
