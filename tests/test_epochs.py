"""Each epoch takes each prompt once, whatever the batch size, and whatever a resume changes."""

import math
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import harness
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from picoverl import distributed
from picoverl.prompts.epochs import Epochs, Stream
from picoverl.run.stateful import Snapshot

IN_EPOCHS = "trainer.total_training_steps=null trainer.total_epochs"


@st.composite
def streams(draw, count=None):
    count = count or draw(st.integers(1, 12))
    size, seed = draw(st.integers(1, count)), draw(st.integers(0, 2))
    return Stream("rows", count, size, seed, draw(st.booleans()), total_epochs=3)


def batches(epochs, first=0):
    return [epochs.batch(number) for number in range(first, epochs.total_batches())]


def resumed(saved, drawn, stream, settings=None, draws_ahead=False):
    """Return new epochs that go on from `saved`, or from a release's `settings`."""
    with tempfile.TemporaryDirectory() as folder:
        Snapshot({"epochs": saved} if saved else {}, []).write(Path(folder))
        progress = {"batches_drawn": drawn}
        epochs = Epochs(stream, draws_ahead)
        epochs.resume(SimpleNamespace(path=Path(folder), progress=progress, settings=settings))
    return epochs


def assert_whole_epochs(dealt, count, epochs):
    """No prompt may be in a batch twice, or be two turns ahead of another."""
    seen = Counter(dict.fromkeys(range(count), 0))
    for batch in dealt:
        assert len(set(batch)) == len(batch)
        seen.update(batch)
        assert max(seen.values()) - min(seen.values()) <= 1
    assert set(seen.values()) == {epochs}


def batch_of_release(stream, number):
    epoch, batch = divmod(number, stream.count // stream.batch_size)
    order = list(range(stream.count))
    if stream.shuffle:
        generator = distributed.generator(stream.seed, "epoch", epoch)
        order = torch.randperm(stream.count, generator=generator).tolist()
    return order[batch * stream.batch_size :][: stream.batch_size]


@given(streams())
def test_batches_are_full_but_for_the_last(stream):
    epochs = Epochs(stream, draws_ahead=False)
    dealt = batches(epochs)
    assert_whole_epochs(dealt, stream.count, 3)
    assert len(dealt) == math.ceil(3 * stream.count / stream.batch_size)
    assert all(len(batch) == stream.batch_size for batch in dealt[:-1])
    assert epochs.batch(1) == dealt[1]
    if stream.count % stream.batch_size == 0:
        assert dealt == [batch_of_release(stream, number) for number in range(len(dealt))]

    turns = Counter()
    for number, batch in enumerate(dealt):
        assert [epochs.epoch_of(number, each) for each in batch] == [turns[each] for each in batch]
        turns.update(batch)


@given(streams(), st.data())
def test_resumes_with_other_settings_finish_the_epochs(stream, data):
    epochs, dealt = Epochs(stream, draws_ahead=False), []
    for _ in range(3):
        stop = data.draw(st.integers(len(dealt), epochs.total_batches()))
        dealt += [epochs.batch(number) for number in range(len(dealt), stop)]
        same = resumed(epochs, stop, epochs.configured)
        changed = resumed(epochs, stop, data.draw(streams(stream.count)))
        assert batches(same, stop) == batches(epochs, stop)
        epochs = changed
    assert_whole_epochs(dealt + batches(epochs, len(dealt)), stream.count, 3)


@given(streams(), st.data())
def test_prompts_in_flight_are_dealt_again_to_a_synchronous_run(stream, data):
    epochs = Epochs(stream, draws_ahead=True)
    drawn = data.draw(st.integers(0, epochs.total_batches() - 1))
    trained = [each for number in range(drawn) for each in epochs.batch(number)]
    epochs.in_flight = [each for number in range(drawn, drawn + 3) for each in epochs.batch(number)]
    assert resumed(epochs, drawn, stream, draws_ahead=True).in_flight == epochs.in_flight
    for batch in batches(resumed(epochs, drawn, data.draw(streams(stream.count))), drawn):
        trained += batch
    assert sorted(trained) == sorted([*range(stream.count)] * 3)


@given(streams(), st.data())
def test_a_releases_checkpoint_goes_on_as_the_release_would(stream, data):
    steps = 3 * (stream.count // stream.batch_size)
    drawn = data.draw(st.integers(0, steps))
    settings = {
        "data.train_batch_size": stream.batch_size,
        "algorithm.filter_groups.enable": False,
        "trainer.seed": stream.seed,
        "data.seed": None,
        "data.shuffle": stream.shuffle,
    }
    epochs = resumed(None, drawn, stream, settings)
    expected = [batch_of_release(stream, number) for number in range(drawn, steps)]
    assert batches(resumed(epochs, drawn, stream), drawn) == batches(epochs, drawn) == expected


def test_another_seed_reorders_the_rest_and_other_rows_start_anew():
    stream = Stream("rows", 40, 4, seed=0, shuffle=True, total_epochs=1)
    epochs = Epochs(stream, draws_ahead=False)
    first = epochs.batch(0)
    in_order = batches(resumed(epochs, 1, replace(stream, shuffle=False)), 1)
    assert sum(in_order, []) == sorted(set(range(40)) - set(first))
    assert batches(resumed(epochs, 1, replace(stream, seed=1)), 1) != batches(epochs, 1)
    other = replace(stream, fingerprint="others", count=9)
    assert_whole_epochs(batches(resumed(epochs, 1, other), 1), 9, 1)


def rows_by_step(run):
    steps = sorted(int(path.stem) for path in (run.folder / "rollouts").glob("*.jsonl"))
    return [[int(each["origin"].split()[-1]) for each in run.rollouts(step)[::3]] for step in steps]


def branch(parent, step):
    checkpoint = parent.folder / f"global_step_{step}"
    return f"trainer.resume_mode=resume_path trainer.resume_from_path={checkpoint}"


@pytest.fixture(scope="module")
def seven(toy):
    rows = tiny.write_rows(toy.root / "seven.jsonl", tiny.prompts(7))
    return f"data.train_files={rows} data.shuffle=false {IN_EPOCHS}=3"


def test_seven_rows_in_batches_of_four_and_a_branch_in_batches_of_six(toy, seven):
    run = toy.train(seven, "trainer.save_freq=5")
    stream = [1, 2, 3, 4, 5, 6, 7] * 3
    assert rows_by_step(run) == [stream[start : start + 4] for start in range(0, 21, 4)]
    # Batches of six from the start would have ended before this checkpoint's step.
    changes = f"data.train_batch_size=6 {branch(run, 5)}"
    assert rows_by_step(toy.train(seven, changes)) == [[7]]


@pytest.mark.slow
def test_a_resume_in_the_same_folder_is_exact_and_more_epochs_follow(toy, seven):
    job = f"{seven} data.shuffle=true trainer.save_freq=1 actor.optim.lr_scheduler_type=cosine"
    unbroken = toy.train(job)
    harness.assert_same_tensors(toy.train(job, branch(unbroken, 2)).state(), unbroken.state())
    longer = toy.train(job, f"{IN_EPOCHS}=4", folder=unbroken.folder)
    assert Counter(sum(rows_by_step(longer), [])) == dict.fromkeys(range(1, 8), 4)


@pytest.mark.slow
def test_a_last_batch_of_one_prompt_trains_alike_on_two_ranks(toy, seven):
    chats = [{"chat": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}]
    file = tiny.write_rows(toy.root / "five.jsonl", chats * 5)
    jobs = {
        "ppo": f"{toy.ppo} {seven}",
        "sft": f"data.messages_key=chat data.train_files={file} {IN_EPOCHS}=1",
    }
    for name, run in toy.launch(2, jobs).items():
        alone = toy.train(jobs[name])
        assert len(run.series("actor/grad_norm")) == len(alone.series("actor/grad_norm"))
        assert harness.relative_error(run.gradients()[-1], alone.gradients()[-1]) < 1e-3


@pytest.mark.slow
def test_a_branch_of_dynamic_sampling_draws_the_rest_of_the_epoch(toy, monkeypatch):
    job = f"algorithm.filter_groups.enable=true {IN_EPOCHS}=1 trainer.save_freq=1"
    drawn = []
    monkeypatch.setattr("data.Sampler.update", lambda _, indices, __: drawn.append(indices))
    parent = toy.train(job, "data.gen_batch_size=5")
    del drawn[int(parent.series("train/num_gen_batches")[0]) :]
    toy.train(job, "data.gen_batch_size=3 trainer.seed=4", branch(parent, 1))
    assert_whole_epochs(drawn, 12, 1)


@pytest.mark.slow
def test_a_branch_of_a_finished_run_trains_on_all_of_other_rows(toy, seven):
    parent = toy.train(f"{IN_EPOCHS}=1 trainer.save_freq=3")
    run = toy.train(seven, f"{IN_EPOCHS}=1", branch(parent, 3))
    assert rows_by_step(run) == [[1, 2, 3, 4], [5, 6, 7]]
