"""The one walker of nested batches and state."""

from collections import OrderedDict, namedtuple

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from distrain.trees import map_leaves, map_tensors

Pair = namedtuple("Pair", "a b")

LEAVES = st.none() | st.integers() | st.text(max_size=2) | st.binary(max_size=2) | st.integers(0, 9).map(torch.tensor)


def containers(inner):
    lists, dicts = st.lists(inner, max_size=3), st.dictionaries(st.text(max_size=2), inner, max_size=3)
    return lists | lists.map(tuple) | dicts | dicts.map(OrderedDict) | st.builds(Pair, inner, inner)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.recursive(LEAVES, containers, max_leaves=10))
def test_tensors_are_changed_in_the_same_order_and_containers_as_by_torchs_pytree(tree):
    def numbering():
        seen = []
        return lambda tensor: seen.append(tensor) or f"tensor {len(seen)} is {tensor.item()}"

    assert repr(map_tensors(tree, numbering())) == repr(pytree.tree_map_only(torch.Tensor, numbering(), tree))


def test_a_list_of_plain_values_is_copied_so_that_the_task_may_change_it():
    batch = {"words": ["a", "b"]}
    map_leaves(batch, torch.clone)["words"].pop()
    assert batch == {"words": ["a", "b"]}
