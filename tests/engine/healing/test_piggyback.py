"""What rides along with the gradients arrives as it was sent."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from distrain.engine.healing import piggyback
from distrain.engine.parallel.strategy import PIGGYBACK_WORDS

CPU = torch.device("cpu")
DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
TENSORS = st.builds(
    lambda values, dtype: torch.tensor(values).to(dtype),
    st.floats(0, 200) | st.lists(st.floats(0, 200), max_size=5),
    st.sampled_from(DTYPES),
)
TREES = st.dictionaries(st.text(max_size=4), TENSORS | st.floats() | st.lists(TENSORS, max_size=2), max_size=3)


@given(st.lists(TREES, min_size=1, max_size=3), st.integers(1, 4096))
def test_trees_outlast_the_mean_over_any_number_of_workers(trees, workers):
    words = [piggyback.encode(tree, CPU).float() for tree in trees]
    summed = torch.cat([F.pad(each, (0, PIGGYBACK_WORDS - len(each))) for each in words])
    torch.testing.assert_close(piggyback.decode(summed / workers * workers), trees, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tree", ["x" * 2 * PIGGYBACK_WORDS, torch.zeros(PIGGYBACK_WORDS)])
def test_a_large_tree_is_not_cut_short(tree):
    assert piggyback.encode(tree, CPU) is None
