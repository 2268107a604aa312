"""One stretch of a trial on a pool: from when Tune starts it until it ends or is paused."""

import queue
from dataclasses import replace
from typing import Literal

from distrain.hub.messages import Decision
from distrain.ray.tune.results import LENGTH, WARMUP, Result, result
from distrain.ray.workers.hub_actor import Question
from distrain.runs.outcome import SCHEDULER

Word = Literal["go", "pause", "stop"]


class TrialSession:
    """Passes validations from the pool's thread to Tune's, and Tune's word on each back."""

    def __init__(self, mode: str, stop_at: int | None = None) -> None:
        """`stop_at` is the step at which Tune has stopped the trial before, if it then did not get to save."""
        self._stop_at = stop_at
        self.results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self.history: list[Result] = []
        self.length = self.warmup = 0
        self.last: Result = {}
        self.paused = False
        self._mode = mode
        self._words: queue.SimpleQueue[Word] = queue.SimpleQueue()
        self._asked: int | None = None

    def answer(self, word: Word) -> None:
        self.paused = self.paused or word == "pause"
        self._words.put(word)

    def steer(self, question: Question, halted: bool) -> Decision | None:
        """None while Tune has not answered."""
        decision = question.decision
        if self._stop_at is not None:  # a crash may have come between Tune's word and the checkpoint
            return replace(decision, stop=SCHEDULER) if question.step >= self._stop_at else decision
        if self._asked is not None and question.step != self._asked:
            return decision  # redone after a crash, on the way to the one that Tune is thinking about
        if self._asked is None:
            if self.history and question.step <= self.history[-1]["step"]:
                return decision
            numbers = (len(self.history) + 1, question.step, question.rows_seen)
            heard = result(decision.metrics, decision.value, self._mode, *numbers)
            self.history.append(heard | {LENGTH: self.length, WARMUP: self.warmup})
            if question.step >= self.length or decision.stop:
                self.last = self.history[-1]  # it ends anyway, so Tune hears of this with its end
                return decision
            self._asked = question.step
            self.results.put(self.history[-1])
        try:
            word = self._words.get(timeout=0.25)
        except queue.Empty:
            return replace(decision, halt=True) if halted else None
        self._asked, self._stop_at = None, question.step if word == "stop" else None
        return replace(decision, stop=SCHEDULER if word == "stop" else "", halt=word == "pause")
