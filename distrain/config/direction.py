"""Whether lower is plainly better for a metric, so that `validate.mode` may be left out."""

import re
from collections.abc import Mapping

from distrain.config.formulas import Formula, with_derived
from distrain.redaction import words_of

_LOWER = re.compile(
    r"\b(\w*loss(es)?|err|errors?|perplexity|ppl|nll|xent|b?ce|cross ?entropy|kld?|divergence|bp[bcd]|bits per \w+"
    r"|[wcep]er|r?msl?e|nr?mse|ma[es]|mase|[sw]?mape|brier( score)?|ece|crps|fid( score)?|lpips"
    r"|neg(ative)? log ?likelihood)\b"
)
# Beside one of those, each of these may turn it round, or make it another thing.
_DOUBT = re.compile(
    r"\b(neg\w*|minus|inv|inverse|reciprocal|not?|non|free|without|under|below|within|acc\w*|score|reward|gain"
    r"|improve\w*|reduc\w*|drop|decrease|delta|diff\w*|gap|margin|ratio|scale|correct\w*|detect\w*|precision|recall"
    r"|f|au[cr]\w*|ap|map|m?iou|dice|bleu|psnr|ssim|corr\w*|success|win)\b"
)


def _is_named_lower(name: str) -> bool:
    rest, count = _LOWER.subn("", " ".join(words_of(name)))
    is_subtracted = re.match(r"\s*1?\s*-", name)
    return bool(count) and not _DOUBT.search(rest) and not is_subtracted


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
