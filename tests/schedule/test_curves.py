import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distrain.config.schedules import SHAPES, read_curve
from distrain.config.schema import Place
from distrain.schedule.curves import ONE_ENDED


def values(written, length, steps=None):
    curve = read_curve(written, Place("lr"))
    assert read_curve(curve.as_plain(), Place("lr")) == curve
    return [curve.at(step, length) for step in range(steps or length)]


def test_cosine_is_torchs_cosine_annealing():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.3)
    scheduler, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=19, eta_min=0.01), []
    for _ in range(20):
        expected.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    assert values({"cosine": [0.3, 0.01]}, 20) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (0.5, [0.5] * 5),
        ({"linear": [1, 0]}, [1, 0.75, 0.5, 0.25, 0]),
        ({"linear": [1, 0], "warmup": 2}, [0.5, 1, 1, 0.5, 0]),
        ({"constant": 1, "warmup": 0.8}, [0.25, 0.5, 0.75, 1, 1]),
        ({"constant": 1, "cooldown": 4}, [1, 0.75, 0.5, 0.25, 0]),
        ({"constant": 1, "warmup": 2, "cooldown": 0.4}, [0.5, 1, 1, 0.5, 0]),
        ({"constant": 1, "warmup": 3, "cooldown": 4}, [1 / 3, 2 / 3, 1, 0.5, 0]),
        ({"constant": 1, "cooldown": 0.01}, [1, 1, 1, 1, 0]),
        ({"constant": 1, "cooldown": 500}, [0.8, 0.6, 0.4, 0.2, 0]),
        ({"exponential": [16, 1], "cooldown": 2}, [16, 8, 4, 2, 0]),
        ({"exponential": [16, 1]}, [16, 8, 4, 2, 1]),
        ({"inverse_sqrt": 1, "warmup": 1}, [1, 2**-0.5, 3**-0.5, 0.5, 5**-0.5]),
    ],
)
def test_curves_worked_by_hand(written, expected):
    assert values(written, 5) == pytest.approx(expected)


@given(st.sampled_from(["linear", "cosine", "exponential"]), st.floats(0.1, 9), st.floats(0.1, 9), st.integers(2, 50))
def test_a_curve_runs_from_first_to_last_and_then_holds(shape, first, last, length):
    found = values({shape: [first, last]}, length, length + 3)
    assert found[0] == pytest.approx(first) and found[length - 1 :] == pytest.approx([last] * 4)
    assert all(min(first, last) - 1e-9 <= value <= max(first, last) + 1e-9 for value in found)


@given(st.sampled_from(SHAPES), st.integers(0, 30), st.integers(1, 30), st.integers(1, 30))
def test_a_cooldown_changes_no_earlier_step_and_falls_in_a_line_to_zero(shape, warmup, steady, cooldown):
    before = warmup + steady
    written, length = {shape: 3 if shape in ONE_ENDED else [3, 1], "warmup": warmup}, before + cooldown
    plain, cooled = values(written, length), values(written | {"cooldown": cooldown}, length, length + 2)
    assert cooled[:before] == plain[:before] and cooled[length - 1 :] == [0, 0, 0]
    line = torch.linspace(plain[before - 1], 0, cooldown + 1, dtype=torch.float64)
    assert cooled[before - 1 : length] == pytest.approx(line.tolist())
