"""Whether lower is plainly better for a metric, so that `validate.mode` may be left out."""

import re
from collections.abc import Mapping

from distrain.config.formulas import Formula, with_derived
from distrain.redaction import words_of

_LOWER = re.compile(
    r"\b((?!gloss)\w*loss(es)?|err|errors?|perplexity|ppl|nll|xent|b?ce|cross ?entropy|kld?|divergence|bp[bcd]"
    r"|bits per (byte|char|character|dim|pixel|token|word)|[wce]er|per$|r?msl?e|nr?mse|rmsd|mae|mase|[sw]?mape"
    r"|brier( score)?|ece|crps|fid( score)?|lpips|neg(ative)? log ?likelihood)\b"
)
# Beside one of those, each of these may turn it round.
_NEGATION = re.compile(
    r"\b(neg|negative|negated|minus|inv|inverse|reciprocal|not?|non|zero|free|without|under|below|within|at)\b"
)
# Each of these may make it another thing: `mae_top1` is a masked autoencoder's accuracy.
_SCORE = re.compile(
    r"\b(acc\w*|score|reward|gain|improve\w*|reduc\w*|drop|decrease|delta|diff|difference|gap|ratio|scale|correct\w*"
    r"|detect\w*|precision|recall|f|r|au[cr]\w*|ap|map|m?iou|dice|bleu|rouge|psnr|ssim|corr\w*|success|win|mrr|ndcg"
    r"|knn|probe|likelihood|coverage|explained)\b|\btop$"
)
# A loss is often named after the score that it serves, as in `dice_loss` and `loss_iou`.
_NAMED_LOSS = re.compile(r".*\b(loss|err|error)|(.* )?loss (m?iou|dice|ssim)")


def _is_named_lower(name: str) -> bool:
    phrase = " ".join(words_of(name))
    rest, count = _LOWER.subn("", phrase)
    is_negated = _NEGATION.search(rest) or re.match(r"\s*1?\s*-", name)
    may_be_score = _SCORE.search(rest) and not _NAMED_LOSS.fullmatch(phrase)
    return bool(count) and not is_negated and not may_be_score


def lower_is_better(metric: str, derived: Mapping[str, Formula]) -> bool:
    """A derived metric is tried out: it must not fall when a loss in its formula rises, whatever its name."""
    if metric not in derived:
        return _is_named_lower(metric)
    inputs = _inputs(metric, derived)
    rises = []
    for name in filter(_is_named_lower, inputs):
        for level in (0.3, 3.0):
            before = dict.fromkeys(inputs, level)
            low, high = (with_derived(means, derived)[metric] for means in (before, before | {name: 1.1 * level}))
            if high < low:
                return False
            rises.append(high > low)
    return _is_named_lower(metric) or (any(rises) and all(map(_is_named_lower, inputs)))


def _inputs(metric: str, derived: Mapping[str, Formula]) -> set[str]:
    """The task's own metrics that it is worked out from."""
    if metric not in derived:
        return {metric}
    return {name for needed in derived[metric].names for name in _inputs(needed, derived)}
