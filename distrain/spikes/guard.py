"""What follows an alarm: the four actions, and the ladder of `recover`."""

import math
from typing import Any, Literal, NamedTuple

from distrain.config.sections.spike import Spike
from distrain.spikes.drift import Drift
from distrain.spikes.quantile import QuantileRule
from distrain.spikes.readings import Alarm, Reading
from distrain.spikes.running_mean import RunningMeanRule
from distrain.spikes.severity import LARGE_SHARE, Baseline, Levels

PROBE_AT = 8
EXPECTED_TIMES = 10
LEVEL_AT = 32
MAX_NON_FINITE = 32
RELAPSE_STEPS = 50
MAX_ROLLBACKS = 3
ROLLBACK_STEPS = 1000

Action = Literal["update", "drift", "warn", "clip", "level", "pass", "skip", "probe", "raise", "stop"]
SKIPPING = ("pass", "skip", "probe", "raise", "stop")


class Doubt(NamedTuple):
    """A reason to probe the weights, and what the probe goes by.

    `known` is the last step before the trouble, with its loss. Weights whose loss on that batch is now past `limit`
    may be damaged, and past `severe` gravely so. `relapse` says that the trouble began soon after a rollback.
    """

    known: tuple[int, float] | None
    limit: float
    severe: float
    relapse: bool


class Verdict(NamedTuple):
    """The guard's decision on one step.

    An action that is not `SKIPPING` applies the update, `clip` after clipping the gradient's norm to `clip_to`.

    `pass` skips a non-finite step that is not to count as an alarm. With a `doubt`, a probe is to follow.
    """

    action: Action
    alarm: Alarm | None = None
    clip_to: float = math.inf
    doubt: Doubt | None = None

    @property
    def applies(self) -> bool:
        return self.action not in SKIPPING


CALM = Verdict("update")


class Rise(NamedTuple):
    """What a streak of alarms is measured against. It is fixed at the first, before that enters the history.

    It is `sudden` if its first loss was already large. It is `expected` if the learning rate has just risen, or if a
    rollback was just tried: the rise is then likely to be the run's own course.
    """

    step: int
    large: float
    severe: float
    norm: float
    sudden: bool
    expected: bool

    @property
    def skips_above(self) -> float:
        return self.severe + (EXPECTED_TIMES - 1) * abs(self.severe) if self.expected else self.severe


class Guard:
    """Judges one optimizer's steps, from numbers that are the same on every worker.

    A history from before `first_step` is that of other data, and is not taken back.
    """

    def __init__(self, options: Spike, workers: int = 1, first_step: int = 0) -> None:
        self._options, self._first_step = options, first_step
        self.rule: QuantileRule | RunningMeanRule = (
            QuantileRule(options.window, options.warmup)
            if options.rule == "quantile"
            else RunningMeanRule(options, workers)
        )
        self.weighs_alarms = options.action == "recover" and options.rule == "quantile"
        self._drift, self._baseline = Drift(), Baseline()
        self.streak = 0
        self._rise: Rise | None = None
        self._finite_alarms: list[Reading] = []
        self._non_finite = 0
        self._rollbacks: list[int] = []
        self._known: tuple[int, float] | None = None
        self._wrecked_above: float | None = None

    @property
    def is_wrecked(self) -> bool:
        """Whether training goes on from weights that were found gravely damaged, and have not healed."""
        return self._wrecked_above is not None

    def calm_limits(self, step: int, rows: int) -> tuple[float, float] | None:
        """A finite loss and norm within these raise no alarm. None until the rule has a limit for the whole loss."""
        if not isinstance(self.rule, QuantileRule) or step < self.rule.warmup:
            return None
        limit = self.rule.loss_limit(rows)
        return (limit, self.rule.norm_limit(rows)) if math.isfinite(limit) else None

    def judge(self, step: int, reading: Reading) -> Verdict:
        if not (math.isfinite(reading.loss) and math.isfinite(reading.norm)):
            return self._judge_non_finite(step, reading)
        self._non_finite = 0
        alarm = self.rule.alarm(reading) if step >= self.rule.warmup else None
        verdict = self._judge_alarm(step, reading, alarm) if alarm else self._accept(step, reading)
        if verdict.applies:
            self._baseline.observe(reading)
        return verdict

    def _accept(self, step: int, reading: Reading) -> Verdict:
        jump = self._jump_without_limit(step, reading)
        if self.streak:
            self._end_streak()
        if self._wrecked_above is not None and reading.loss <= self._wrecked_above:
            self._wrecked_above = None
        self._known = (step, reading.loss)
        self.rule.accept(reading)
        drift = self._drift.observe(reading)
        return jump or (Verdict("drift", drift) if drift else CALM)

    def _jump_without_limit(self, step: int, reading: Reading) -> Verdict | None:
        """While the rule has no limit nothing finite is skipped, but a loss that turns severe is a reason to probe."""
        if not (self.weighs_alarms and self._known and reading.loss > self._known[1] and self._baseline.has_start):
            return None
        assert isinstance(self.rule, QuantileRule)
        warming_up, relapse = step < self.rule.warmup, self.on_probation(step)
        was_judged = self.rule.has_loss_limit and not warming_up
        if was_judged or (warming_up and relapse) or not self._options.rolls_back:  # early swings may be wild, and heal
            return None
        bound = self._measure_rise(step, reading).skips_above
        if not self._known[1] <= bound < reading.loss:
            return None
        alarm = Alarm("loss", reading.loss, bound, reading.worst_worker())
        return Verdict("warn", alarm, doubt=Doubt(self._known, bound, bound, relapse))

    def _judge_alarm(self, step: int, reading: Reading, alarm: Alarm) -> Verdict:
        rise = self._extend_streak(step, reading)
        self._finite_alarms.append(reading)
        if len(self._finite_alarms) == LEVEL_AT:
            doubt = self._doubt(rise, mild=not rise.expected)
            worth_a_probe = self.weighs_alarms and self._options.rolls_back and reading.loss > doubt.limit
            self._take_level(step)
            return Verdict("level", alarm, doubt=doubt if worth_a_probe else None)
        norm_limit = self.rule.norm_limit(reading.rows)
        if self.streak == 1:
            self.rule.begin_streak(reading)
        if self._options.action != "recover":
            return Verdict(self._options.action, alarm)
        if self.weighs_alarms and reading.loss <= rise.skips_above:
            return self._let_through(rise, reading, alarm, norm_limit)
        if self.streak == 1 and norm_limit < math.inf:
            return Verdict("clip", alarm, norm_limit)  # skipping lone alarms would drop the rare examples
        return self._skip(rise, alarm)

    def _let_through(self, rise: Rise, reading: Reading, alarm: Alarm, norm_limit: float) -> Verdict:
        """Healthy runs have such alarms, so all but an outsize gradient is applied as a plain loop would apply it."""
        if rise.expected:
            return Verdict("warn", alarm)
        has_not_healed = self.streak == PROBE_AT and rise.sudden and reading.loss > rise.large
        doubt = self._doubt(rise, mild=True) if has_not_healed and self._options.rolls_back else None
        # A loss that has risen, as for a class that is new, rightly brings a gradient that has risen as far.
        growth = 1 + max(reading.loss - rise.large, 0) / abs(rise.large or 1)
        if reading.norm > growth * rise.norm:
            return Verdict("clip", alarm, growth * min(norm_limit, rise.norm), doubt)
        return Verdict("warn", alarm, doubt=doubt)

    def _judge_non_finite(self, step: int, reading: Reading) -> Verdict:
        signal, value = ("grad_norm", reading.norm) if math.isfinite(reading.loss) else ("loss", reading.loss)
        alarm = Alarm(signal, value, None, reading.worst_worker())
        self._non_finite += 1
        if self._non_finite == MAX_NON_FINITE:
            self._end_streak()  # a resumed run gets as many tries again
            return Verdict("stop", alarm)
        # Without `finite_only`, an infinite loss is still a spike in the ordinary way: it is far worse than the mean.
        if not (self._options.finite_only or (step >= self.rule.warmup and self.rule.alarm(reading))):
            return Verdict("pass", alarm)
        rise = self._extend_streak(step, reading)
        return Verdict("raise", alarm) if self._options.action == "raise" else self._skip(rise, alarm)

    def _skip(self, rise: Rise, alarm: Alarm) -> Verdict:
        due = self.streak == PROBE_AT
        if self.weighs_alarms:  # these alarms are all severe, so there is nothing to wait for
            due = self.streak == 2 or self.streak % PROBE_AT == 0
        if due and self._options.rolls_back:
            return Verdict("probe", alarm, doubt=self._doubt(rise, mild=not rise.expected))
        return Verdict("skip", alarm)

    def _extend_streak(self, step: int, reading: Reading) -> Rise:
        self.streak += 1
        self._rise = self._rise or self._measure_rise(step - self.streak + 1, reading)
        return self._rise

    def _measure_rise(self, step: int, reading: Reading) -> Rise:
        levels = self._levels(reading.rows)
        return Rise(step, *levels, sudden=not reading.loss <= levels.large, expected=self._expects_a_rise(step))

    def _levels(self, rows: int) -> Levels:
        limit = self.rule.loss_limit(rows)
        if self.weighs_alarms:
            return self._baseline.levels(limit, self.rule.norm_limit(rows))
        return Levels(limit, limit, math.inf)

    def _expects_a_rise(self, step: int) -> bool:
        return self.weighs_alarms and (self._baseline.rate_has_risen() or self.on_probation(step))

    def _doubt(self, rise: Rise, mild: bool) -> Doubt:
        limit = rise.large if mild else rise.severe
        if self.weighs_alarms and self._known:  # with no limit in force, its loss may have been high all along
            limit = max(limit, self._known[1] + LARGE_SHARE * abs(self._known[1]))
        severe = max(rise.severe, limit)
        return Doubt(self._known, limit, severe, self.on_probation(rise.step))

    def doubt_between_steps(self, step: int, rows: int, final: bool) -> Doubt:
        """For a probe of the weights that are to take `step`. If the run is not `final`, a rise may yet heal."""
        rise = self._rise or Rise(step, *self._levels(rows), sudden=True, expected=self._expects_a_rise(step))
        if final:
            return self._doubt(rise, mild=True)
        if rise.expected:
            return self._doubt(rise._replace(severe=rise.skips_above), mild=False)
        return self._doubt(rise, mild=rise.sudden)

    def has_large_alarm(self) -> bool:
        """Whether the streak that is under way casts doubt on the weights."""
        if not self.weighs_alarms:
            return self.streak > 1
        if self._rise is None or self._non_finite:
            return self.streak > 0
        return self._finite_alarms[-1].loss > self._rise.large

    def accept_objective(self, step: int) -> None:
        """The loss itself has changed, so what was seen before says nothing of what is to come."""
        self._take_level(step)
        self._baseline.start_over()

    def accept_wreck(self, step: int, severe: float) -> None:
        """There is no way back from grave damage. Training may heal it, and skipping cannot."""
        if not self._non_finite:  # those steps are still counted, until they end the run
            self._take_level(step)
        self._wrecked_above = severe

    def _take_level(self, step: int) -> None:
        if self._finite_alarms:
            self.rule.rebase(self._finite_alarms)
            self._known = (step, self._finite_alarms[-1].loss)
        self._drift = Drift()
        self._end_streak()

    def _end_streak(self) -> None:
        self.streak = self._non_finite = 0
        self._rise = None
        self._finite_alarms.clear()

    def on_probation(self, step: int) -> bool:
        """Whether damage that shows at this step came so soon after a rollback that its snapshot is in doubt."""
        return bool(self._rollbacks) and step - self._rollbacks[-1] <= RELAPSE_STEPS

    def count_rollback(self, step: int) -> bool:
        """Returns whether the budget of rollbacks is now spent."""
        self._rollbacks = [*(earlier for earlier in self._rollbacks if step - earlier < ROLLBACK_STEPS), step]
        return len(self._rollbacks) >= MAX_ROLLBACKS

    def _of_this_data(self, state: dict[str, Any]) -> dict[str, Any]:
        known = state.get("known")
        return Guard(self._options).state_dict() if known and known[0] < self._first_step else state

    def rewind(self, state: dict[str, Any]) -> None:
        """Take back a snapshot's history. The count of rollbacks stays."""
        state = self._of_this_data(state)
        if state["rule"] == self._options.rule:
            self.rule.load_state_dict(state["history"])
        self._drift.load_state_dict(state["drift"])
        self._baseline = Baseline()
        if "baseline" in state:  # without it, the run is judged as one that starts here, from trained weights
            self._baseline.load_state_dict(state["baseline"])
        known = state.get("known")
        self._known, self._wrecked_above = known and tuple(known), state.get("wrecked_above")
        self._end_streak()

    def state_dict(self) -> dict[str, Any]:
        return {
            "rule": self._options.rule,
            "history": self.rule.state_dict(),
            "drift": self._drift.state_dict(),
            "baseline": self._baseline.state_dict(),
            "known": self._known and list(self._known),
            "wrecked_above": self._wrecked_above,
            "streak": self.streak,
            "rise": list(self._rise) if self._rise and self.weighs_alarms else None,
            "finite_alarms": [list(reading) for reading in self._finite_alarms],
            "non_finite": self._non_finite,
            "rollbacks": list(self._rollbacks),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = self._of_this_data(state)
        self.rewind(state)
        self.streak, self._non_finite, self._rollbacks = state["streak"], state["non_finite"], list(state["rollbacks"])
        self._finite_alarms = [Reading(*reading) for reading in state["finite_alarms"]]
        if state.get("rise") and self.weighs_alarms:  # the rule or the action may have changed since
            self._rise = Rise(*state["rise"])
