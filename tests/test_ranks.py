"""Real torchrun and FSDP2 on two ranks."""

import sys

import harness
import pytest
import tiny
import torch
from harness import ROOT, execute, torchrun_command
from replay import assert_replays

pytestmark = pytest.mark.device

BUDGET = "actor.ppo_max_token_len_per_gpu={0} critic.ppo_max_token_len_per_gpu={0}"
NEW_HEAD = "algorithm.adv_estimator=gae critic.optim.lr=0 trainer.total_training_steps=1"


@pytest.fixture(scope="module")
def runs(toy):
    uneven = [tiny.row("x" * 24), tiny.row("y")]
    jobs = {
        "grpo": "",
        "grpo, a sample a pass, with KL": BUDGET.format(1)
        + " actor.use_kl_loss=true actor.kl_loss_coef=0.3",
        "grpo, replicated": BUDGET.format(45) + " model_engine=ddp actor.ppo_mini_batch_size=2",
        "grpo, static": "actor.use_dynamic_bsz=false actor.ppo_micro_batch_size=4",
        "ppo": toy.ppo,
        "ppo, small budget": f"{toy.ppo} {BUDGET.format(45)}",
        "ppo, replicated": f"{toy.ppo} {BUDGET.format(45)} model_engine=ddp",
        "ppo, a rank without a sample": f"{toy.ppo} rollout.n=1 data.train_batch_size=1 "
        "actor.ppo_mini_batch_size=1",
        "uneven": f"data.train_files={tiny.write_rows(toy.root / 'uneven.jsonl', uneven)} "
        f"data.train_batch_size=2 actor.ppo_mini_batch_size=2 {BUDGET.format(50)}",
        "gemma2": f"model.path={tiny.save(toy.root / 'gemma2-ranks', tiny.model('gemma2'))}",
        **{name: f"model.path={toy.family(name)}" for name in tiny.RECENT},
        "new head": NEW_HEAD,
        "new head, replicated": f"{NEW_HEAD} model_engine=ddp",
        "random": "reward.custom_reward_function.name=logged_random reward.num_workers=2 "
        "model_engine=ddp "
        f"reward.custom_reward_function.reward_kwargs.log={toy.root}/calls",
        "reward model": "reward.reward_model.enable=true "
        f"reward.reward_model.model_path={toy.critic} "
        "reward.reward_model.micro_batch_size_per_gpu=2 data.train_batch_size=3 "
        "actor.ppo_mini_batch_size=3",
        "one step": "trainer.total_training_steps=1",
        "infinite": "",
    }
    folders = {name: toy.folder() for name in jobs}
    arguments = [toy.arguments(jobs[name], folder=folders[name]) for name in jobs]
    arguments[-1].insert(0, "infinite_gradient_on_rank_one")
    arguments[list(jobs).index("ppo, small budget")].insert(0, "in_small_pieces")
    output = harness.launch(2, arguments, toy.root).stdout
    return {name: harness.Run(folder) for name, folder in folders.items()} | {
        "jobs": jobs,
        "output": output,
    }


@pytest.mark.parametrize(
    "name",
    [
        "grpo",
        "grpo, a sample a pass, with KL",
        "grpo, replicated",
        "grpo, static",
        "ppo",
        "ppo, small budget",
        "ppo, replicated",
        "ppo, a rank without a sample",
        "uneven",
        "gemma2",
        *tiny.RECENT,
    ],
)
def test_replay(runs, name):
    assert_replays(runs[name])


def test_only_one_rank_speaks(runs):
    assert (
        runs["output"].count("The model is in")
        == runs["output"].count("Passes")
        == len(runs["jobs"])
    )


def test_a_new_value_head_is_the_same_on_any_layout(toy, runs):
    heads = [
        run.state()["critic/weight/head.weight"]
        for run in (toy.train(NEW_HEAD), runs["new head"], runs["new head, replicated"])
    ]
    assert heads[0].isfinite().all() and heads[0].any()
    assert torch.equal(heads[0], heads[1]) and torch.equal(heads[0], heads[2])


def test_a_random_scorer_is_called_once_a_sample_and_all_ranks_train_on_that(toy, runs):
    called = sorted(map(float, (toy.root / "calls").read_text().split()))
    assert len(set(called)) == 24
    assert called == sorted(s["score"] for step in (1, 2) for s in runs["random"].rollouts(step))
    assert_replays(runs["random"])


def test_a_sharded_reward_model_scores_uneven_shares(toy, runs):
    alone = toy.train(runs["jobs"]["reward model"])
    scores = [[s["score"] for s in run.rollouts(1)] for run in (alone, runs["reward model"])]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


def test_an_infinite_gradient_on_one_rank_is_skipped_on_all(runs):
    assert runs["infinite"].series("actor/skipped_updates") == [0, 1]
    untouched = runs["one step"].state() | {"actor/skipped_in_a_row": torch.tensor([1])}
    harness.assert_same_tensors(runs["infinite"].state(), untouched)


@pytest.mark.slow
def test_an_exception_on_one_rank_ends_all(toy):
    arguments = toy.arguments(
        "reward.custom_reward_function.name=fails_on_rank_one reward.num_workers=2"
    )
    result = execute(torchrun_command(2, ROOT / "train_ppo.py", *arguments), timeout=120)
    assert result.returncode != 0
    assert "the scorer's own mistake" in result.stderr and "train.jsonl, row" in result.stderr


# The ranks are forked, since under torchrun the race is lost too seldom to show.
LATE_THREADS = """
import gc, os, pathlib, sys, time, torch
import torch.distributed as dist
from picoverl import distributed

def rank(index, file):
    with distributed.exiting_together():
        dist.init_process_group("gloo", store=dist.FileStore(file, 4), rank=index, world_size=4)
        sys.held = dist.group.WORLD  # as FSDP's mesh holds it
        time.sleep(0.5)  # until the threads have named themselves
        sys.setswitchinterval(1)
        threads = pathlib.Path("/proc/self/task").iterdir()
        late = [int(each.name) for each in threads if "runloop" in (each / "comm").read_text()]
        assert late
        for thread in late:
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        distributed.total(torch.zeros(1))
    sys.exit(0)

gc.freeze()
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for attempt in range(5):
    children = [os.fork() or rank(index, f"{sys.argv[1]}/{attempt}") for index in range(4)]
    assert not any([os.waitpid(child, 0)[1] for child in children])
"""


@pytest.mark.slow  # it needs an idle machine
@pytest.mark.skipif(sys.platform != "linux", reason="sets threads' priorities")
def test_ranks_end_cleanly_when_gloos_threads_are_late(tmp_path):
    result = execute([sys.executable, "-c", LATE_THREADS, str(tmp_path)])
    assert result.returncode == 0, result.stderr[-3000:]


def test_a_bad_setting_is_reported_once(toy):
    result = execute(torchrun_command(2, ROOT / "train_ppo.py", "rollout.nn=2"))
    assert result.returncode != 0 and result.stderr.count("no such setting") == 1


def test_a_missing_model_and_file_end_plain_python_with_status_2(toy):
    arguments = toy.arguments("model.path=/no/model data.train_files=absent.jsonl")
    result = execute([sys.executable, "train_ppo.py", *arguments])
    assert result.returncode == 2 and result.stderr.count("\n") == 3
    assert "model.path" in result.stderr and "data.train_files" in result.stderr
