"""Batches and saved states keep whatever fields and values a fork has put in them."""

from collections import Counter, deque
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from data import Batch, Prompt
from picoverl import distributed
from picoverl.errors import ConfigError
from picoverl.forward.packing import Budget, Sample, plan_micro_batches
from picoverl.metrics import summaries
from picoverl.run.stateful import Snapshot


@dataclass(frozen=True, eq=False)
class Mine(Batch):
    anything: Any = None


def batch_of(group, scores=None, width=2, cls=Batch, **more):
    zeros = torch.zeros(len(group), width)
    prompts = [Prompt(torch.tensor([1, g]), [], "", g, {}, "") for g in group]
    return cls(
        prompts=prompts,
        group=torch.tensor(group),
        response_ids=zeros.long(),
        lengths=torch.full([len(group)], width),
        mask=zeros == 0,
        truncated=zeros[:, 0] > 0,
        rollout_log_probs=zeros,
        scores=torch.tensor(scores or group).double(),
        rewards=zeros,
        **more,
    )


def test_join_keeps_unequal_groups_apart():
    joined = Batch.join([batch_of([0, 0, 0, 1]), batch_of([0, 0])])
    assert joined.group.tolist() == [0, 0, 0, 1, 2, 2]


@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=6), min_size=1, max_size=3))
def test_rows_share_a_group_after_a_join_only_if_they_did(groups):
    joined = Batch.join([batch_of(labels) for labels in groups]).group.tolist()
    before = [(index, label) for index, labels in enumerate(groups) for label in labels]
    assert len(set(zip(before, joined, strict=True))) == len(set(before)) == len(set(joined))


def test_join_pads_each_field_and_drops_what_one_batch_lacks():
    first = batch_of([0], width=1, cls=Mine, anything=torch.ones(1, 5), values=torch.ones(1, 1))
    first = replace(first, teacher_top_ids=torch.ones(1, 1, 4), score_parts={"a": torch.ones(1)})
    second = batch_of([0], width=3, cls=Mine, anything=torch.ones(1, 5))
    second = replace(second, teacher_top_ids=torch.ones(1, 3, 4), token_rewards=torch.ones(1, 3))
    joined = Batch.join([first, second])
    assert type(joined) is Mine and joined.anything.shape == (2, 5) and joined.values is None
    assert joined.teacher_top_ids.sum(-1).tolist() == [[4, 0, 0], [4, 4, 4]]
    assert joined.token_rewards.tolist() == [[0, 0, 0], [1, 1, 1]]
    assert joined.score_parts["a"].isnan().tolist() == [False, True]


def test_join_keeps_the_failures_that_only_one_batch_has():
    failure = {"scored": torch.tensor([False]), "failure": ["error"], "info": [{"error": "down"}]}
    joined = Batch.join([batch_of([0]), replace(batch_of([0]), **failure)])
    assert joined.scored.dtype == torch.bool and joined.scored.tolist() == [True, False]
    assert (joined.failure, joined.info) == (["", "error"], [{}, {"error": "down"}])


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_a_new_column_follows_its_rows(kind):
    batch = batch_of([0, 1, 2], cls=Mine, anything={"x": kind([5, 6, 7]), "all": 3})
    mixed = Batch.join([batch.select([2, 0]), batch.select([1])]).to(torch.device("cpu"))
    assert list(mixed.anything["x"]) == [7, 5, 6] and mixed.anything["all"] == 3


@pytest.mark.parametrize(
    ("group", "scores", "fraction"),
    [
        ([0, 0, 0, 0, 1, 1, 2, 2], [1, 1, 1, 1, 0, 0, 1, 1], 1),
        ([7, 3, 7, 3, 3], [1, 0, 1, 0, 1], 0.5),
        ([0, 1, 2], [1, 1, 0], 0),
    ],
)
def test_equal_groups(group, scores, fraction):
    assert summaries.metrics(batch_of(group, scores))["critic/score/equal_groups"] == fraction


def test_differing_prompts_in_a_group_all_count_towards_the_token_budget():
    samples = [Sample(0, 0, 3, 5), Sample(1, 0, 20, 5)]
    assert sorted(plan_micro_batches(samples, Budget(25), 1)) == [[0], [1]]


def stored_and_read(state, folder):
    loaded = []
    objects = {"it": SimpleNamespace(state_dict=lambda: state, load_state_dict=loaded.append)}
    Snapshot(objects, [Batch, Prompt]).write(folder)
    Snapshot.read(folder, [Batch, Prompt]).restore(objects)
    return loaded[0]


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
KEYS = SCALARS | st.tuples(SCALARS)


def containers(items):
    return st.lists(items) | st.tuples(items, items) | st.dictionaries(KEYS, items) | st.sets(KEYS)


@given(st.recursive(SCALARS | st.just(["tensor", "0"]), containers, max_leaves=8))
def test_a_plain_state_comes_back_as_it_was(tmp_path_factory, state):
    assert stored_and_read(state, tmp_path_factory.mktemp("state")) == state


def test_tensors_arrays_and_records_come_back_as_they_were(tmp_path):
    tensor = torch.arange(6).view(2, 3).T
    state = [tensor, tensor, np.arange(2.0), deque([1], 3), Counter("aab"), batch_of([4])]
    *tensors, array, queue, counts, batch = stored_and_read(state, tmp_path)
    assert all(map(tensor.equal, tensors)) and isinstance(array, np.ndarray) and array[1] == 1
    assert (queue.maxlen, counts["a"], counts["z"]) == (3, 2, 0)
    assert batch.prompts[0].ids.tolist() == [1, 4]
    with pytest.raises(ConfigError, match="The state of it holds a function"):
        stored_and_read([lambda: 0], tmp_path)


def test_a_mesh_numbers_the_ranks_along_each_axis(monkeypatch):
    def new_subgroups(groups, timeout):
        (local_group,) = [group for group in groups if distributed.rank() in group]
        return local_group, groups

    monkeypatch.setattr(torch.distributed, "new_subgroups_by_enumeration", new_subgroups)
    monkeypatch.setattr(distributed, "size", lambda: 12)
    monkeypatch.setattr(distributed, "_group", distributed._group.__wrapped__)  # without its cache
    axes, grid = ("dp", "ep", "tp"), np.arange(12).reshape(2, 3, 2)
    for rank in range(12):
        monkeypatch.setattr(distributed, "rank", lambda rank=rank: rank)
        mesh = distributed.Mesh(ep=3, tp=2)
        dp, ep, tp = map(mesh.rank, axes)
        assert grid[dp, ep, tp] == rank and (mesh.size("sp"), mesh.rank("sp")) == (1, 0)
        lines = (grid[:, ep, tp], grid[dp, :, tp], grid[dp, ep])
        assert list(map(mesh.group, axes)) == [line.tolist() for line in lines]
    with pytest.raises(ConfigError, match="12 ranks"):
        distributed.Mesh(tp=5)
