import json
import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import vectors

from distrain.metrics.ranking import Standing, ranked
from distrain.metrics.totals import Totals

VECTORS = vectors("reporter")


def number(value):
    return math.nan if value is None else float(value)


def means_of(steps):
    totals = Totals()
    for step in steps:
        for name, value in step["stats"].items():
            if step["weight"] is None:
                totals.add_plain(name, [number(value)])
            else:
                totals.add(name, [number(value) * number(step["weight"])], [number(step["weight"])])
    return totals.means()


@pytest.mark.parametrize("case", VECTORS["means"], ids=lambda case: case["name"])
def test_means_are_espnets(case):
    for steps, expected in ((case["steps"], case["means"]), (case["steps"][-case["last"] :], case["last_means"])):
        found = means_of(steps)
        assert found.keys() <= expected.keys()
        for name, value in expected.items():
            assert found.get(name, math.nan) == pytest.approx(number(value), rel=1e-9, abs=1e-9, nan_ok=True)


def test_ranking_and_patience_are_espnets_with_nan_last():
    for case in VECTORS["best"]:
        values, expected = [number(value) for value in case["values"]], case.get("corrected", case)
        order = ranked(range(1, len(values) + 1), lambda epoch, values=values: values[epoch - 1], case["mode"])
        standing, stops = Standing(), []
        for epoch, value in enumerate(values, 1):
            standing.record(epoch, value, case["mode"])
            stops += [epoch] * standing.out_of_patience(case["patience"])
        assert (order, standing.step) == (expected["order"], expected["best_epoch"]), case
        assert next(iter(stops), None) == expected["stop_after_epoch"], case


entries = st.lists(st.tuples(st.floats(-1e6, 1e6, width=32), st.integers(1, 999)), min_size=1, max_size=40)


@given(entries, st.randoms(use_true_random=False))
def test_a_mean_is_exact_however_its_terms_are_grouped_and_stored(terms, random):
    whole = Totals()
    for _, group in sorted((random.random(), group) for group in (terms[0::3], terms[1::3], terms[2::3]) if group):
        part = Totals()
        part.add("x", *zip(*group, strict=True))
        whole.merge(part)
        whole = Totals.from_state_dict(json.loads(json.dumps(whole.state_dict(), allow_nan=False)))
    exact = float(sum(Fraction(total) for total, _ in terms))
    assert whole.means()["x"] == pytest.approx(exact / sum(count for _, count in terms), rel=0, abs=1e-22)


def test_a_non_finite_value_spoils_only_a_strict_mean():
    lenient, strict = Totals(), Totals()
    lenient.add("x", [2.0, math.inf, math.nan], [1, 1, 0])
    strict.add("x", [2.0, math.inf], [1, 1], strict=True)
    strict.add("weightless", [2.0, math.nan], [1, 0], strict=True)
    assert lenient.means() == {"x": 2.0}
    assert math.isnan(strict.means()["x"]) and strict.means()["weightless"] == 2.0
