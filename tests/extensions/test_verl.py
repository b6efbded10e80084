"""verl's commands run as they are."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import harness
import pyarrow
import pyarrow.parquet
import pytest
import tiny
import yaml

import config
from picoverl.compose import compose, resolve
from picoverl.compose.values import dotted, leaves
from picoverl.errors import ConfigError
from picoverl.extensions import verl
from picoverl.settings import schema

SETTINGS = schema.settings(config.Config())


def load(*words):
    return config.from_command_line(words).config


def value_of(cfg, key):
    for name in key.split("."):
        cfg = cfg[name] if isinstance(cfg, dict) else getattr(cfg, name)
    return schema.to_tree(cfg)


@pytest.fixture(scope="module")
def launches():
    path = Path(os.environ.get("PICOVERL_SHARED", ""), "reference/verl_commands.json")
    if not path.is_file():
        pytest.skip("set PICOVERL_SHARED to a folder that holds reference/verl_commands.json")
    commands = json.loads(path.read_text())["commands"]
    return {command["name"]: command["overrides"] for command in commands}


@pytest.mark.slow
def test_every_launch_composes_with_its_values_intact(launches, capsys):
    from hydra.core.override_parser.overrides_parser import OverridesParser

    assert len(launches) == 50
    for overrides in launches.values():
        with pytest.raises(SystemExit, match="0"):
            load(*overrides, "--cfg", "job", "--resolve")
        printed = capsys.readouterr()
        tree = yaml.safe_load(printed.out)
        parsed = OverridesParser.create().parse_overrides(overrides)
        expected = {override.key_or_group: override.value() for override in parsed}
        for key, value in expected.items():
            if verl.class_of(key, SETTINGS) in ("same", "renamed"):
                assert value_of(tree, verl.our_name(key, SETTINGS)) in (value, [value]), key
            else:
                assert key in printed.err


def made_small(toy, overrides, ranks):
    """Return the same launch with another model, files, sizes and logger."""
    rows = toy.root / "verl.parquet"
    if not rows.exists():
        problems = [tiny.row(f"{i}+1", str(i + 1), "openai/gsm8k") for i in range(8)]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(problems), rows)
    micro_batch = ""
    if "ppo_micro_batch_size=" in " ".join(overrides):
        micro_batch = "actor_rollout_ref.actor.ppo_micro_batch_size=2"
    reward_model = ""
    if "reward_model.enable=True" in overrides:
        reward_model = f"reward_model.model.path={toy.critic}"
    # One launch leaves RLOO with one sample a prompt, which is refused here.
    small = f"""actor_rollout_ref.rollout.n=2
        actor_rollout_ref.model.path={toy.model} critic.model.path={toy.model}
        {reward_model} data.train_files={rows} data.val_files={rows}
        data.train_batch_size=4 data.max_prompt_length=32 data.max_response_length=8
        actor_rollout_ref.actor.ppo_mini_batch_size=2 trainer.total_training_steps=2
        actor_rollout_ref.rollout.tensor_model_parallel_size=1 trainer.logger=console
        trainer.nnodes=1 trainer.n_gpus_per_node={ranks} trainer.default_local_dir={toy.folder()}
        {micro_batch}
        +actor_rollout_ref.rollout.engine_kwargs.vllm.kv_cache_memory_bytes=20000000"""
    return [*(word for word in overrides if "override_config" not in word), *small.split()]


KINDS = (
    "ppo_trainer/run_deepseek7b_llm",
    "grpo_trainer/run_qwen3-8b",
    "rloo_trainer/run_qwen2-7b",
    "remax_trainer/run_qwen2.5-3b_seq_balance",
    "reinforce_plus_plus_trainer/run_qwen2-7b_math_rf",
    "gspo_trainer/test_gspo_3b_math",
    "grpo_trainer/run_qwen2_5-3b_gsm8k_grpo_lora",
    "ppo_trainer/run_qwen2-7b_rm",
    "rollout_correction/run_with_rollout_corr",
    "ppo_trainer/run_deepseek7b_llm_sp2",
)
QUICK_START = """data.train_batch_size=8 data.max_prompt_length=512 data.max_response_length=256
    actor_rollout_ref.actor.ppo_mini_batch_size=8 actor_rollout_ref.actor.use_dynamic_bsz=true
    actor_rollout_ref.actor.use_kl_loss=true actor_rollout_ref.rollout.name=vllm
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 actor_rollout_ref.rollout.n=4
    algorithm.adv_estimator=grpo trainer.n_gpus_per_node=1 trainer.nnodes=1 trainer.logger=console
    trainer.total_epochs=1 trainer.save_freq=-1 trainer.test_freq=-1"""


@pytest.mark.slow
def test_ten_kinds_of_launch_train(toy, launches):
    jobs = [made_small(toy, launches[name], ranks=2) for name in KINDS]
    harness.launch(2, jobs, toy.root)
    for job in jobs:
        run = harness.Run(load(*job).trainer.default_local_dir)
        assert len(run.series("actor/grad_norm")) == 2 and run.config["rollout"]["name"] == "vllm"


@pytest.mark.slow
def test_a_plain_command_trains(toy, tmp_path):
    model = tiny.save(tmp_path / "model", tiny.model(max_position_embeddings=1024))
    rows = [tiny.row(f"{i}+1", str(i + 1), "openai/gsm8k") for i in range(16)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    files = ["data.train_files=rows.parquet", "data.val_files=rows.parquet"]
    words = [*QUICK_START.split(), f"actor_rollout_ref.model.path={model}", *files]
    command = harness.torchrun_command(1, harness.ROOT / "train_ppo.py", *words)
    result = harness.execute(command, cwd=tmp_path)
    assert result.returncode == 0 and result.stderr == "", result.stderr[-3000:]
    assert "Triton" not in result.stdout
    assert len(harness.Run(tmp_path / "checkpoints/picoverl/run").series("actor/kl_loss")) == 2


@pytest.mark.parametrize(
    ("word", "key", "value"),
    [
        ("actor_rollout_ref.actor.grad_clip=0.5", "actor.optim.clip_grad", 0.5),
        ("--actor-rollout-ref.rollout.n=3", "rollout.n", 3),
        ("actor.optim={lr:0.5,warmup_style:cosine}", "actor.optim.lr_scheduler_type", "cosine"),
        ("actor_rollout_ref.model.custom_chat_template=[x]", "model.custom_chat_template", "[x]"),
        ("critic.optim.lr=${actor_rollout_ref.actor.clip_ratio}", "critic.optim.lr", 0.2),
        ("critic.model.fsdp_config.param_offload=True", "critic.fsdp.param_offload", True),
        ("actor_rollout_ref.actor.fsdp_config.dtype=bf16", "model.dtype", "bfloat16"),
        ("custom_reward_function.path=0123", "reward.custom_reward_function.path", "0123"),
        ("reward_model.model.path=rm", "reward.reward_model.model_path", "rm"),
        ("reward_model.enable=null", "reward.reward_model.enable", False),
        ("actor_rollout_ref.nccl_timeout=5", "trainer.nccl_timeout", 5),
        ("actor.optim.optimizer=sgd", "actor.optim.optimizer", "SGD"),
        ("algorithm.filter_groups.metric=seq_reward", "algorithm.filter_groups.metric", "score"),
        ("trainer.logger=[console,mlflow]", "trainer.logger", ["console"]),
    ],
)  # fmt: skip
def test_renamed(word, key, value):
    assert value_of(load(word), key) == value


def test_a_file_in_verls_names(tmp_path):
    (tmp_path / "old.yaml").write_text("actor_rollout_ref:\n  rollout: {n: 3, load_format: auto}")
    assert load(f"--config-path={tmp_path}", "--config-name=old").rollout.n == 3


def test_what_is_not_needed_is_listed_once_and_changes_nothing(capsys):
    words = """ray_kwargs.ray_init.num_cpus=4 actor_rollout_ref.actor.strategy=fsdp2
        +trainer.use_legacy_worker_impl=disable actor_rollout_ref.model.use_remove_padding=True
        algorithm.use_pf_ppo=False +actor_rollout_ref.model.override_config.attention_dropout=0."""
    assert load(*words.split()) == load()
    (line,) = capsys.readouterr().err.splitlines()
    assert all(line.count(word.strip("+").partition("=")[0]) == 1 for word in words.split())


@pytest.mark.parametrize(
    "word",
    [
        "algorithm.use_pf_ppo=True",
        "actor_rollout_ref.actor.checkpoint.load_contents=[model]",
        "actor_rollout_ref.actor.megatron.virtual_pipeline_model_parallel_size=2",
        "actor_rollout_ref.rollout.quantization=fp8",
        "actor_rollout_ref.model.mtp.enable=true",
        "+actor_rollout_ref.model.override_config.resid_pdrop=0.1",
        "critic.model.lora_rank=8",
    ],
)
def test_what_would_change_the_result_is_refused_by_name(word):
    with pytest.raises(ConfigError, match="not supported: .") as refusal:
        load(word)
    assert str(refusal.value).startswith(word.strip("+").partition("=")[0])


def test_an_entry_of_a_dict_setting_is_kept():
    made = load("+actor_rollout_ref.actor.optim.override_optimizer_config.momentum=0.9")
    assert made.actor.optim.override_optimizer_config == {"momentum": 0.9}


def test_a_mistake_behind_the_prefix_is_still_one():
    with pytest.raises(ConfigError, match=r"Did you mean actor.optim.lr\?"):
        load("actor_rollout_ref.actor.optim.lrr=1")


def test_none_of_our_settings_is_caught_by_the_table():
    assert {verl.class_of(key, SETTINGS) for key in SETTINGS} == {"same"}


# Against verl itself


@pytest.fixture(scope="module")
def verls_configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verl")
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*download, "-q", "verl==0.9.1", "-d", folder], check=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder)
    return folder / "verl/trainer/config"


@pytest.fixture(scope="module")
def verls_defaults(verls_configs):
    tree = compose(verls_configs, "ppo_trainer", ["actor_rollout_ref.rollout.name=vllm"])
    tree["reward"]["reward_model"]["rollout"]["name"] = "vllm"
    return {dotted(keys): x for keys, x in leaves(resolve(tree)) if keys[-1] != "_target_"}


@pytest.mark.slow
def test_every_setting_of_verls_has_a_class_and_its_default_is_accepted(verls_defaults, tmp_path):
    assert len(verls_defaults) > 700
    for key, value in verls_defaults.items():
        name = verl.our_name(key, SETTINGS)
        if verl.class_of(key, SETTINGS) in ("same", "renamed"):
            assert name in SETTINGS or name.startswith("distillation.teacher_models."), key
        for part in reversed(key.split(".")):
            value = {part: value}
        (tmp_path / "one.yaml").write_text(yaml.safe_dump(value))
        load(f"--config-path={tmp_path}", "--config-name=one")


@pytest.mark.slow
def test_each_default_is_verls_or_is_listed_as_differing(verls_defaults):
    ours, page = load("data.train_files=x"), (harness.ROOT / "docs/from-verl.md").read_text()
    listed = page.partition("## Defaults that differ")[2].partition("\n## ")[0]
    differing = set()
    for key, value in verls_defaults.items():
        name, is_old_name = verl.our_name(key, SETTINGS), verl.class_of(key, SETTINGS) == "renamed"
        is_set = name in SETTINGS and not (is_old_name and value is None)
        if is_set and value_of(ours, name) not in (value, [value], value or []):
            differing.add(name)
    assert [name for name in sorted(differing) if f"`{name}`" not in listed] == []


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["dp", "megatron"])
def test_our_composer_gives_hydras_tree(verls_configs, engine):
    import hydra
    from omegaconf import OmegaConf

    overrides = [f"model_engine={engine}"]
    with hydra.initialize_config_dir(str(verls_configs), version_base=None):
        theirs = hydra.compose("ppo_trainer", overrides)
    ours = compose(verls_configs, "ppo_trainer", overrides)
    assert ours == OmegaConf.to_container(theirs)
    names = ["actor_rollout_ref.rollout.name=vllm", "reward.reward_model.rollout.name=vllm"]
    theirs = OmegaConf.merge(theirs, OmegaConf.from_dotlist(names))
    ours = resolve(compose(verls_configs, "ppo_trainer", overrides + names))
    assert ours == OmegaConf.to_container(theirs, resolve=True)
