"""Tensor and expert parallelism under verl's engine names."""

import harness
import pytest
from engines import VLLM
from model_checks import tensors
from replay import assert_replays

import algos
import config
from picoverl.errors import ConfigError
from picoverl.extensions.model_parallel.settings import AXES

pytestmark = pytest.mark.device
pytest.importorskip("transformers", minversion="5.19")


def under(engine, **sizes):
    """Return the overrides for these sizes, in the engine's own names."""
    words = [f"model_engine={engine}"]
    for role in ("actor", "critic"):
        words.append(f"{role}.optim.lr_scheduler_type=constant")
        for axis, size in sizes.items():
            if (role, axis) != ("critic", "expert"):  # the critic has no experts
                words.append(f"{role}.{engine}.{AXES[engine].get(axis, axis)}={size}")
    return " ".join(words)


OFFLOADED = {"param_offload": "true", "optimizer_offload": "true"}
# The model, and its layout; on top of PPO with a critic and a reference.
LAYOUTS = {
    2: {
        "tensor, tied, offloaded": ("llama", under("megatron", tensor=2, **OFFLOADED)),
        "expert": ("qwen3_moe", under("veomni", expert=2)),
        "both": ("qwen3_moe", under("torchtitan", tensor=2, expert=2)),
    },
    4: {
        "tensor and FSDP": ("qwen2", under("torchtitan", tensor=2)),
        "tensor and sequence": ("qwen3", under("megatron", tensor=2, sequence=2)),
        "tensor and replicas": ("llama", under("torchtitan", tensor=2, replicate=2)),
        "tensor alone, with experts": ("qwen3_moe", under("megatron", tensor=2)),
        "more expert ranks": ("qwen3_moe", under("megatron", tensor=2, expert=4, **OFFLOADED)),
        "expert and sequence": ("qwen3_moe", under("veomni", expert=2, sequence=2, fsdp_size=2)),
        "expert, with sinks": ("gpt_oss", under("torchtitan", expert=4)),
        "recurrent": ("qwen3_next", under("megatron", tensor=2, expert=2)),
        "wrapped": ("gemma3", under("megatron", tensor=2)),
        "replayed": (
            "qwen3_moe",
            under("veomni", expert=2, sequence=2)
            + " actor.veomni.router_replay.mode=R2 actor.ppo_mini_batch_size=4",
        ),
        "a group without a sample": (
            "qwen3_moe",
            under("megatron", tensor=2, expert=4)
            + " rollout.n=1 data.train_batch_size=1 actor.ppo_mini_batch_size=1",
        ),
    },
}
CASES = [
    pytest.param(ranks, name, marks=[pytest.mark.slow] if ranks > 2 or name == "both" else [])
    for ranks in LAYOUTS
    for name in LAYOUTS[ranks]
]


def job(toy, family):
    return f"""{toy.ppo} model.path={toy.family(family)} trainer.critic_warmup=0 trainer.save_freq=1
        trainer.total_training_steps=2 actor.ppo_max_token_len_per_gpu=45"""


def resumed_from(run, step):
    path = f"{run.folder}/global_step_{step}"
    return f"trainer.resume_mode=resume_path trainer.resume_from_path={path}"


@pytest.fixture(scope="module")
def runs(toy, request):
    launched = {}

    def on(ranks):
        if ranks not in launched:
            launched[ranks] = None  # a launch that fails is not tried again for each test
            wanted = harness.selected(request, LAYOUTS[ranks])
            jobs = {}
            for name, (family, layout) in wanted.items():
                jobs[name] = f"{job(toy, family)} {layout}"
            alone = toy.train(job(toy, "qwen3_moe"))
            last = under("megatron", tensor=2, expert=ranks)
            jobs["from one rank"] = f"{job(toy, 'qwen3_moe')} {last} {resumed_from(alone, 2)}"
            launched[ranks] = toy.launch(ranks, jobs) | {"alone": alone}
        return launched[ranks]

    return on


@pytest.mark.parametrize(("ranks", "name"), CASES)
def test_replay_and_resuming_on_one_rank(toy, runs, ranks, name):
    run = runs(ranks)[name]
    assert_replays(run)
    loaded = toy.train(job(toy, LAYOUTS[ranks][name][0]), resumed_from(run, 2))
    harness.assert_same_tensors(loaded.state(), run.state())
    harness.assert_same_tensors(tensors(loaded.folder / "hf"), tensors(run.folder / "hf"))


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_checkpoint_of_one_rank_resumes_in_a_layout(runs, ranks):
    harness.assert_same_tensors(runs(ranks)["from one rank"].state(), runs(ranks)["alone"].state())


@pytest.mark.parametrize("name", ["tensor, tied, offloaded"])
def test_a_saved_config_goes_on_under_dp(toy, runs, name):
    run = runs(2)[name]
    words = [f"--config-path={run.folder}", "--config-name=config", "model_engine=dp"]
    made = config.from_command_line(words).config
    assert made.layout("actor") == config.Layout()
    assert run.config["actor"]["fsdp_config"]["param_offload"]
    assert not made.actor.fsdp_config.param_offload


def test_a_file_that_lays_out_another_engine_is_refused(tmp_path):
    (tmp_path / "mine.yaml").write_text("actor: {megatron: {tensor_model_parallel_size: 2}}")
    with pytest.raises(ConfigError, match="needs model_engine=megatron"):
        config.from_command_line([f"--config-path={tmp_path}", "--config-name=mine"])


@pytest.mark.slow
def test_with_vllm_and_kl(toy):
    layout = under("megatron", tensor=2, expert=2)
    changes = f"{VLLM} {layout} model.path={toy.family('qwen3_moe')} actor.use_kl_loss=true"
    assert_replays(toy.launch(2, {"": f"{changes} actor.kl_loss_coef=0.3"})[""])


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama", under("megatron", tensor=4), "tensor_model_parallel_size .4. does not.* heads"),
        ("llama", under("megatron", tensor=3), "tensor_model_parallel_size .3.*ranks .8"),
        ("llama", under("veomni", expert=2), "expert_parallel_size.*no experts"),
        ("qwen3_moe", under("veomni", expert=8), "expert_parallel_size.*the model's 12"),
        ("gpt2", under("megatron", tensor=2), "tensor_model_parallel_size.*no plan"),
        ("llama", under("megatron", tensor=2) + " model.lora_rank=2", "LoRA"),
        ("llama", under("torchtitan", data_parallel_shard_size=2), "shard_size.*there are 8"),
        ("llama", "actor.megatron.tensor_model_parallel_size=2", "needs model_engine=megatron"),
        ("llama", "model_engine=veomni actor.veomni.router_replay.mode=R2", "no routers"),
        ("qwen3_moe", "model_engine=veomni actor.veomni.router_replay.mode=R3", "go together"),
        ("llama", "model_engine=megatron actor.megatron.use_dist_checkpointing=true", "not supp"),
        ("llama", "+actor.megatron.override_transformer_config.moe_aux_loss_coeff=0.1", "not supp"),
    ],
)
def test_refused_by_name(toy, family, changes, words):
    with pytest.raises(ConfigError, match=words):
        toy.prepare(f"model.path={toy.family(family)} trainer.n_gpus_per_node=8 --check", changes)


VERLS = {
    "megatron": """actor.megatron.tensor_model_parallel_size=2
        actor.megatron.context_parallel_size=2
        actor.megatron.expert_model_parallel_size=4 actor.megatron.expert_tensor_parallel_size=1
        actor.megatron.pipeline_model_parallel_size=1 actor.megatron.param_offload=True
        actor.megatron.virtual_pipeline_model_parallel_size=null actor.megatron.grad_offload=True
        actor.megatron.optimizer_offload=True actor.megatron.use_mbridge=True
        actor.megatron.override_transformer_config.recompute_granularity=full
        actor.optim.override_optimizer_config.optimizer_offload_fraction=1 actor.strategy=megatron
        actor.optim.optimizer=adam actor.optim.lr_decay_style=linear actor.optim.min_lr=1e-4""",
    "veomni": """actor.veomni.expert_parallel_size=4 actor.veomni.ulysses_parallel_size=2
        actor.veomni.param_offload=True actor.veomni.optimizer_offload=True
        ref.veomni.optimizer_offload=True
        actor.veomni.enable_full_shard=True actor.veomni.moe_implementation=fused
        actor.optim.optimizer=adamw actor.optim.lr_min=1e-4""",
    "torchtitan": """actor.torchtitan.tensor_parallel_size=2 actor.torchtitan.expert_parallel_size=4
        actor.torchtitan.context_parallel_size=2 actor.torchtitan.data_parallel_shard_size=2
        actor.torchtitan.param_offload=True actor.torchtitan.optimizer_offload=True
        actor.torchtitan.attn_type=flex actor.optim.name=AdamW actor.optim.min_lr_factor=0.1""",
}


@pytest.mark.parametrize("engine", VERLS)
def test_verls_launch_passes_and_keeps_its_values(toy, engine):
    words = " ".join(f"actor_rollout_ref.{word}" for word in VERLS[engine].split())
    base = f"model.path={toy.family('qwen3_moe')} trainer.n_gpus_per_node=8 actor.use_kl_loss=true"
    made = toy.prepare(base, f"model_engine={engine} {words} --check").config
    assert made.layout("actor") == config.Layout(tensor=1 if engine == "veomni" else 2, expert=4)
    assert made.layout("ref") == made.layout("actor")
    assert made.actor.ulysses_sequence_parallel_size == made.ref.ulysses_sequence_parallel_size == 2
    assert made.actor.fsdp_config.param_offload and made.actor.fsdp_config.optimizer_offload
    rates = [algos.learning_rate(made.actor.optim, step, 3) for step in (0, 1, 3)]
    assert rates == pytest.approx([1e-3, 7.75e-4 if engine == "veomni" else 7e-4, 1e-4])
