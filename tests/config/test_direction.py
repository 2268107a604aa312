"""When `validate.mode` may be left out."""

import pytest

import distrain
from distrain.config.loading import load_config

CONFIG = {"task": "a.py:A", "data": {"train": "t", "valid": "v"}, "steps": 1, "batch_size": 1, "optimizer": "a:B"}
LOWER = "loss val_loss loss/box valLoss top5_error error_rate perplexity ppl wer mse RMSE logloss neg_log_likelihood"
LOWER += " dice_loss loss_iou margin_loss reward_loss diffusion_loss loss_per_token bits_per_byte val_per top5_ce"
UNCLEAR = "accuracy auroc neg_loss loss_accuracy error_free_rate 1-error inv_mse answer power glossary loss_reduction"
UNCLEAR += " tokens_per_second return_per_episode ndcg_per_user gloss_em mae_top1 mse_r2 recall_at_1pct_error"


def mode(metric, *overrides, derived=(), **validate):
    config = CONFIG | {"validate": {"metric": metric, **validate}, "derived": dict(derived)}
    return load_config(config, overrides).validate.mode


@pytest.mark.parametrize("metric", LOWER.split())
def test_a_loss_or_an_error_is_minimised(metric):
    assert mode(metric) == "min"


@pytest.mark.parametrize("metric", UNCLEAR.split())
def test_any_other_metric_needs_a_mode(metric):
    with pytest.raises(distrain.InputError, match=r"validate\.mode: say which"):
        mode(metric)
    assert [mode(metric, mode=given) for given in ("min", "max")] == ["min", "max"]


def test_a_derived_metric_is_judged_by_its_formula():
    for name, formula in {"total": "2 * loss + mse", "bits": "loss / log(2)", "error": "1 - accuracy"}.items():
        assert mode(name, derived={name: formula}) == "min"
    for name, formula in {"my_loss": "-loss", "fit": "1 / loss", "error": "mse - loss", "sum": "loss + f1"}.items():
        with pytest.raises(distrain.InputError, match=r"validate\.mode"):
            mode(name, derived={name: formula})


def test_a_mode_is_not_carried_over_to_a_metric_that_it_may_not_suit():
    assert mode("accuracy", "validate.metric=f1", mode="max") == "max"
    assert mode("auroc", "validate.metric=auroc", mode="min") == "min"
    for old, written, new in (("loss", "min", "accuracy"), ("accuracy", "max", "loss")):
        with pytest.raises(distrain.InputError, match=r"validate\.mode"):
            mode(old, f"validate.metric={new}", mode=written)
