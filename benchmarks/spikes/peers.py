"""Other trainers' rules, each in the place of distrain's guard, so that nothing else differs between the runs."""

from collections import deque

import numpy as np

from distrain.config.sections.spike import Spike
from distrain.spikes.guard import CALM, Guard, Verdict
from distrain.spikes.readings import Alarm, Reading


class Clipping(Guard):
    """Applies every update, a non-finite one too."""

    def skips(self, reading: Reading) -> bool:
        return False

    def judge(self, step: int, reading: Reading) -> Verdict:
        return Verdict("skip", Alarm("loss", reading.loss, None, 0)) if self.skips(reading) else CALM


class Lightning(Clipping):
    """`SpikeDetection` with its defaults. Where it raises, for a person to go on without the batch, this skips."""

    def __init__(self, options: Spike, workers: int) -> None:
        super().__init__(options, workers)
        self._accepted: deque[float] = deque(maxlen=10)

    def skips(self, reading: Reading) -> bool:
        if not np.isfinite(reading.loss):
            return True
        if self._accepted and reading.loss > self._accepted[-1]:
            mean = np.mean(self._accepted)
            if reading.loss - mean >= 2 * abs(mean):
                return True
        self._accepted.append(reading.loss)
        return False


class Olmo(Clipping):
    """`SkipStepOptimizer` with its defaults: from the 64th step, both signals within 6 sigma of the 128 before.

    Skipped values enter the history too, so after a NaN nothing passes until it has left the window.
    """

    def __init__(self, options: Spike, workers: int) -> None:
        super().__init__(options, workers)
        self._seen: deque[tuple[float, float]] = deque(maxlen=129)

    def skips(self, reading: Reading) -> bool:
        self._seen.append((reading.loss, reading.norm))
        if len(self._seen) < 64:
            return False
        seen = np.array(self._seen)
        return not np.all(np.abs(seen[-1] - seen[:-1].mean(0)) <= 6 * seen[:-1].std(0, ddof=1))


GUARDS: dict[str, type[Guard]] = {"clipping": Clipping, "Lightning": Lightning, "OLMo-core": Olmo, "distrain": Guard}
