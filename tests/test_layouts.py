"""Every way to lay the models out over ranks gives the plain replay's gradients and weights."""

import subprocess

import harness
import pytest
import tiny
import torch
from harness import ROOT
from replay import assert_replays

from picoverl import distributed
from picoverl.errors import ConfigError

pytestmark = pytest.mark.device


def for_all_models(setting):
    sections = ("actor.fsdp_config", "critic.fsdp", "ref.fsdp_config")
    return " ".join(f"{section}.{setting}" for section in sections)


SMALL = "actor.ppo_max_token_len_per_gpu=25 critic.ppo_max_token_len_per_gpu=25"
SEQUENCE = "actor.ulysses_sequence_parallel_size={0} critic.ulysses_sequence_parallel_size={0}"
ONE_SAMPLE = "rollout.n=1 data.train_batch_size=1 actor.ppo_mini_batch_size=1"
OFFLOADED = f"""{for_all_models("param_offload=true")} actor.fsdp_config.optimizer_offload=true
    critic.fsdp.optimizer_offload=true model.enable_activation_offload=true
    critic.model.enable_activation_offload=true critic.model.enable_gradient_checkpointing=false"""
# On top of PPO with a critic and a reference, by the number of ranks.
LAYOUTS = {
    2: {
        "kept gathered": for_all_models("reshard_after_forward=false"),
        "prefetched": for_all_models("forward_prefetch=true"),
        "offloaded": f"{OFFLOADED} trainer.save_freq=1",
        "offloaded by FSDP": for_all_models("offload_policy=true"),
        "each its own": "actor.fsdp_config.fsdp_size=1 ref.ulysses_sequence_parallel_size=2",
        "sequence parallel": SEQUENCE.format(2),
        "sequence parallel, sliding windows": SEQUENCE.format(2) + " model.path={gemma2}",
        "sequence parallel, three heads": SEQUENCE.format(2) + " model.path={odd}",
        "sequence parallel, recurrent layers": SEQUENCE.format(2) + " model.path={hybrid}",
        "sequence parallel, sinks": SEQUENCE.format(2) + " model.path={sinks}",
        "experts": "model.path={moe}",
        "LoRA, loaded": "model.lora_adapter_path={adapter} " + OFFLOADED,
        "LoRA, new": "model.lora_rank=2 " + SEQUENCE.format(2),
    },
    3: {"sharded unevenly": "", "ranks without a sample": ONE_SAMPLE},
    4: {
        "hybrid": for_all_models("fsdp_size=2"),
        "two sequence-parallel groups": f"{SEQUENCE.format(2)} {for_all_models('fsdp_size=2')}",
        "a group without a sample": f"{SEQUENCE.format(2)} {ONE_SAMPLE}",
        "more ranks than key heads": SEQUENCE.format(4),
    },
}
QUICK = ["offloaded", "each its own", "sequence parallel"]


@pytest.fixture(scope="module")
def runs(toy, request):
    """Launch each number of ranks when it is first asked for."""
    three_heads = {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 1}
    paths = {
        "gemma2": tiny.save(toy.root / "layout-gemma2", tiny.model("gemma2")),
        "odd": tiny.save(toy.root / "layout-odd", tiny.model(**three_heads)),
        "moe": tiny.save(toy.root / "layout-moe", tiny.model("qwen3_moe")),
        "hybrid": toy.family("qwen3_5"),
        "sinks": tiny.save(toy.root / "layout-sinks", tiny.model("gpt_oss", **three_heads)),
        "adapter": toy.adapter,
    }
    base = f"{toy.ppo} {SMALL} trainer.critic_warmup=0 trainer.total_training_steps=2"
    launched = {}

    def on(ranks):
        if ranks not in launched:
            wanted = harness.selected(request, LAYOUTS[ranks])
            jobs = {name: f"{base} {job.format(**paths)}" for name, job in wanted.items()}
            launched[ranks] = None  # a launch that fails is not tried again for each test
            launched[ranks] = toy.launch(ranks, jobs)
        return launched[ranks]

    return on


@pytest.mark.parametrize(
    ("ranks", "name"),
    [
        pytest.param(ranks, name, marks=[] if name in QUICK else [pytest.mark.slow])
        for ranks in LAYOUTS
        for name in LAYOUTS[ranks]
    ],
)
def test_replay(toy, runs, ranks, name):
    adapter = toy.adapter if name == "LoRA, loaded" else None
    if name == "LoRA, new":  # one rank must draw the same A
        adapter = toy.train("model.lora_rank=2 actor.optim.lr=0").folder / "hf/adapter"
    assert_replays(runs(ranks)[name], adapter)


@pytest.mark.parametrize("name", ["offloaded"])
def test_offloaded_state_is_saved_and_restored(toy, runs, name):
    saved = runs(2)[name]
    start = f"trainer.resume_mode=resume_path trainer.resume_from_path={saved.folder}/global_step_2"
    loaded = toy.train(toy.ppo, OFFLOADED, start, "trainer.total_training_steps=2")
    harness.assert_same_tensors(loaded.state(), saved.state())


def test_a_machine_that_would_listen_on_loopback_is_named(monkeypatch):
    """Two ranks take turns in this process. test_machines.py does it in network namespaces."""
    store = torch.distributed.HashStore()
    addresses = {"alpha": "192.0.2.1", "beta": "127.0.1.1"}
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setattr("socket.getaddrinfo", lambda name, *_, **__: [[(addresses[name],)] * 5])

    def check(host, rank, size):
        monkeypatch.setattr("socket.gethostname", lambda: host)
        distributed._refuse_loopback(store, rank, size)

    check("beta", rank=0, size=1)
    check("beta", rank=1, size=2)  # on one machine, loopback will do
    with pytest.raises(ConfigError, match="The name of beta leads to loopback"):
        check("alpha", rank=1, size=2)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    check("beta", rank=0, size=2)


def test_a_problem_names_its_machine_unless_all_have_it(monkeypatch):
    found = [("No model.", "alpha"), ("No model.", "beta"), ("A bad row.", "beta")]
    monkeypatch.setattr(distributed, "launched", lambda: (2, 1))
    monkeypatch.setattr(distributed, "size", lambda: 2)
    monkeypatch.setattr(distributed, "start", lambda _: None)
    monkeypatch.setattr(distributed, "gather_lists", lambda _: found)
    with pytest.raises(ConfigError) as caught:
        distributed.collect_problems(60, lambda: None)
    assert caught.value.args == ("No model.", "On beta: A bad row.")


@pytest.mark.slow
def test_two_machines_with_a_restart(toy):
    """Two torchrun agents. One rank dies once, after the first checkpoint."""
    folder, port = toy.folder(), harness.free_port()
    changes = f"{toy.ppo} trainer.nnodes=2 trainer.n_gpus_per_node=1 trainer.save_freq=1"
    unbroken = toy.launch(2, {"": toy.ppo})[""]
    jobs = toy.root / "two-machines.json"
    harness.write_json(jobs, [["dying_once_on_rank_one", *toy.arguments(changes, folder=folder)]])
    options = f"""--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port} --rdzv-id=test
        --local-addr=127.0.0.1 --max-restarts=3"""
    command = harness.torchrun_command(1, ROOT / "tests/jobs.py", jobs, options=options.split())
    agents = [
        subprocess.Popen(command, cwd=folder.parent, env=harness.environment()) for _ in range(2)
    ]
    try:
        assert [agent.wait(400) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert (folder.parent / "died").exists()
    harness.assert_same_tensors(harness.Run(folder).state(), unbroken.state())
