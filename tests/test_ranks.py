"""Train on two ranks, under real torchrun and FSDP2. All the runs share one launch."""

import sys
from types import SimpleNamespace

import harness
import pytest
import tiny
import torch
from harness import ROOT, execute, torchrun_command
from replay import assert_replays

pytestmark = pytest.mark.device

NEW_HEAD = "algorithm.adv_estimator=gae critic.optim.lr=0 trainer.total_training_steps=1"
# The runs that are compared with the replay.
QUICK = [
    "grpo, one sample per pass, with KL",
    "grpo, replicated",
    "grpo, static",
    "ppo, small budget",
    "ppo, a rank without a sample",
    "uneven",
]
SLOW = ["grpo", "ppo", "ppo, replicated", "gemma2", *tiny.RECENT]
# These jobs run inside the context of that name in tests/jobs.py.
PATCHES = {"ppo, small budget": "in_small_pieces", "infinite": "infinite_gradient_on_rank_one"}


def budget(tokens):
    return f"actor.ppo_max_token_len_per_gpu={tokens} critic.ppo_max_token_len_per_gpu={tokens}"


@pytest.fixture(scope="module")
def launch(toy, request):
    uneven = tiny.write_rows(toy.root / "uneven.jsonl", [tiny.row("x" * 24), tiny.row("y")])
    replayed = {
        "grpo": "",
        "grpo, one sample per pass, with KL": f"""{budget(1)} actor.use_kl_loss=true
            actor.kl_loss_coef=0.3""",
        "grpo, replicated": f"{budget(45)} model_engine=ddp actor.ppo_mini_batch_size=2",
        "grpo, static": "actor.use_dynamic_bsz=false actor.ppo_micro_batch_size=4",
        "ppo": toy.ppo,
        "ppo, small budget": f"{toy.ppo} {budget(45)}",
        "ppo, replicated": f"{toy.ppo} {budget(45)} model_engine=ddp",
        "ppo, a rank without a sample": f"""{toy.ppo} rollout.n=1 data.train_batch_size=1
            actor.ppo_mini_batch_size=1""",
        "uneven": f"""data.train_files={uneven} data.train_batch_size=2
            actor.ppo_mini_batch_size=2 {budget(50)}""",
        "gemma2": f"model.path={tiny.save(toy.root / 'gemma2-ranks', tiny.model('gemma2'))}",
        **{name: f"model.path={toy.family(name)}" for name in tiny.RECENT},
    }
    jobs = harness.selected(request, replayed) | {
        "new head": NEW_HEAD,
        "new head, replicated": f"{NEW_HEAD} model_engine=ddp",
        "random": f"""reward.custom_reward_function.name=logged_random reward.num_workers=2
            reward.custom_reward_function.reward_kwargs.log={toy.root}/calls model_engine=ddp""",
        "one step": "trainer.total_training_steps=1",
        "infinite": "",
    }
    runs, commands = {}, []
    for name, changes in jobs.items():
        runs[name] = harness.Run(toy.folder())
        arguments = toy.arguments(changes, folder=runs[name].folder)
        if name in PATCHES:
            arguments.insert(0, PATCHES[name])
        commands.append(arguments)
    return SimpleNamespace(runs=runs, output=harness.launch(2, commands, toy.root).stdout)


@pytest.fixture
def runs(launch):
    return launch.runs


@pytest.mark.parametrize("name", harness.cases(QUICK + SLOW, QUICK))
def test_replay(runs, name):
    assert_replays(runs[name])


def test_only_one_rank_prints(launch):
    assert launch.output.count("The model is in") == len(launch.runs)
    assert launch.output.count("Passes") == len(launch.runs)


def test_a_new_value_head_is_the_same_on_any_layout(toy, runs):
    layouts = [toy.train(NEW_HEAD), runs["new head"], runs["new head, replicated"]]
    one_rank, sharded, replicated = (run.state()["critic/weight/head.weight"] for run in layouts)
    assert one_rank.isfinite().all() and one_rank.any()
    assert torch.equal(one_rank, sharded) and torch.equal(one_rank, replicated)


def test_a_random_scorer_is_called_once_per_sample_and_all_ranks_train_on_that(toy, runs):
    returned = sorted(map(float, (toy.root / "calls").read_text().split()))
    assert len(set(returned)) == 24
    samples = runs["random"].rollouts(1) + runs["random"].rollouts(2)
    assert returned == sorted(sample["score"] for sample in samples)
    assert_replays(runs["random"])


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
        tasks = pathlib.Path("/proc/self/task").iterdir()
        late = [int(task.name) for task in tasks if "runloop" in (task / "comm").read_text()]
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


@pytest.mark.slow
def test_a_missing_model_and_file_end_plain_python_with_status_2(toy):
    arguments = toy.arguments("model.path=/no/model data.train_files=absent.jsonl")
    result = execute([sys.executable, "train_ppo.py", *arguments])
    assert result.returncode == 2 and result.stderr.count("\n") == 3
    assert "model.path" in result.stderr and "data.train_files" in result.stderr
