"""Loading, exporting and offloading, on one rank."""

import json
import re
import shutil
import weakref

import harness
import pytest
import tiny
import torch
from model_checks import copies, trainer_for
from replay import assert_replays, load
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForCausalLM

import config
import train_ppo
import workers
from picoverl.cli import export
from picoverl.errors import ConfigError
from picoverl.forward import model as forward
from picoverl.metrics import timing
from picoverl.models import offload, shards, weight_files
from picoverl.settings import schema

pytestmark = pytest.mark.device


def indexed_names(folder):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    return index["weight_map"].keys()


@pytest.fixture
def dirty_memory(monkeypatch):
    """Memory that is reused can look right by chance."""
    to_empty = torch.nn.Module.to_empty

    def poisoning(self, **options):
        for tensor in [*to_empty(self, **options).parameters(), *self.buffers()]:
            tensor.detach().fill_(torch.nan)
        return self

    monkeypatch.setattr(torch.nn.Module, "to_empty", poisoning)


@pytest.mark.parametrize(
    "family",
    harness.cases(["llama", "gemma2", "gpt2", "phi", "qwen3_moe", "mamba"], ["llama", "qwen3_moe"]),
)
def test_loading_and_exporting_in_pieces_equal_the_plain_way(
    toy, tmp_path, family, dirty_memory, monkeypatch
):
    monkeypatch.setattr(weight_files, "FILE_BYTES", 20_000)
    made = tiny.model(family)
    tiny.tokenizer().save_pretrained(tmp_path)
    made.save_pretrained(tmp_path, max_shard_size=20_000)
    loaded = trainer_for(toy, f"model.path={tmp_path}").actor.model.model
    for kind in ("named_parameters", "named_buffers"):  # which also shows the same ties
        actual = harness.gathered(dict(getattr(loaded, kind)()))
        harness.assert_same_tensors(actual, harness.gathered(dict(getattr(made, kind)())))

    run = toy.train(f"model.path={tmp_path} actor.optim.lr=0 trainer.save_freq=2")
    export.export(run.folder / "global_step_2", tmp_path / "again")
    for folder in (run.folder / "hf", tmp_path / "again"):
        assert indexed_names(folder) == indexed_names(tmp_path)
        harness.assert_same_tensors(
            load(AutoModelForCausalLM, folder).state_dict(), made.state_dict()
        )


def test_no_whole_model_is_held_while_loading(toy, monkeypatch):
    alive, most, read = weakref.WeakSet(), [], weight_files.read

    def watching(path, model):
        assert all(parameter.is_meta for parameter in model.parameters())
        for name, tensor in read(path, model):
            alive.add(tensor.untyped_storage())
            most.append(len(alive))
            yield name, tensor

    monkeypatch.setattr(weight_files, "read", watching)
    trainer_for(toy, toy.ppo)
    assert len(most) > 60 and max(most) <= 3  # this one, the last one, and a tied one


def test_weights_in_the_older_format(toy, tmp_path):
    shutil.copytree(toy.model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="no model.safetensors"):
        trainer_for(toy, f"model.path={tmp_path}")
    state = tiny.model().state_dict()
    torch.save(state, tmp_path / "pytorch_model.bin")
    actor = trainer_for(toy, f"model.path={tmp_path}").actor
    harness.assert_same_tensors(copies(actor.weights(torch.float32)), state)
    torch.save(state | {"lm_head.weight": -state["lm_head.weight"]}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="but they differ"):
        trainer_for(toy, f"model.path={tmp_path}")


def test_override_config_is_as_if_written_into_the_file(toy, tmp_path):
    changes = {"rms_norm_eps": 0.1, "rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}
    written = toy.train(f"model.path={tiny.save(tmp_path, tiny.model(**changes))}")
    run = toy.train("model.override_config={rms_norm_eps:0.1,rope_scaling:{rope_theta:7.0}}")
    harness.assert_same_tensors(run.state(), written.state())
    assert json.loads((run.folder / "hf/config.json").read_text()).items() >= changes.items()
    critic = toy.prepare(toy.ppo, "critic.model.override_config.rms_norm_eps=0.2").critic
    assert critic.config.rms_norm_eps == 0.2


def test_a_tokenizer_from_elsewhere(toy, tmp_path):
    tiny.model().save_pretrained(tmp_path)
    run = toy.train(f"model.path={tmp_path} model.tokenizer_path={toy.model}")
    assert run.rollouts(1)[0]["prompt_ids"] == toy.train().rollouts(1)[0]["prompt_ids"]
    assert (run.folder / "hf/tokenizer.json").is_file()


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_if_trusted(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    folder = tiny.save(tmp_path / "own")
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    stored = json.loads((folder / "config.json").read_text())
    harness.write_json(folder / "config.json", stored | {"model_type": "own", "auto_map": classes})
    with pytest.raises(ConfigError, match="set trust_remote_code"):
        toy.prepare(f"model.path={folder}")
    assert not (tmp_path / "code").exists()
    run = toy.train(f"model.path={folder} model.trust_remote_code=true trainer.save_freq=2")
    harness.assert_same_tensors(run.state(), toy.train().state())
    assert (run.folder / "hf/own.py").is_file()
    export.export(run.folder / "global_step_2", tmp_path / "again", trust_remote_code=True)
    assert (tmp_path / "again/own.py").is_file()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ("model.override_config.rms_norm_ep=1", "Did you mean rms_norm_eps?"),
        ("model.override_config.hidden_size=wide", "model.override_config does not suit"),
        ("model.override_config.vocab_size=70", "has the shape [64, 32]"),
        ("model.tokenizer_path=/absent", "model.tokenizer_path: cannot load"),
        ("actor.ulysses_sequence_parallel_size=2", "does not divide the number of ranks"),
        ("critic.fsdp.fsdp_size=3 trainer.n_gpus_per_node=8 --check", "does not divide"),
    ],
)
def test_refusals(toy, changes, words):
    with pytest.raises(ConfigError, match=re.escape(words)):
        toy.train(changes)


# The memory settings take effect. tests/test_layouts.py shows that they leave the update alone.


def resident(tensors):
    return {shards.local(tensor).untyped_storage().nbytes() > 0 for tensor in tensors}


def test_offloaded_tensors_are_away_outside_their_phase(toy, monkeypatch):
    trainers, seen = [], set()
    make, run = train_ppo.Trainer.__init__, workers.Worker.run_micro_batch

    def looking(self, *arguments):
        (trainer,) = trainers
        adam_states = trainer.critic.optimizer.state.values()
        tensors = {
            "actor": trainer.actor.parameters,
            "ref": trainer.reference.model.model.model.layers.parameters(),
            "critic's Adam": [state["exp_avg"] for state in adam_states],
        }
        on_device = [name for name in tensors if resident(tensors[name]) == {True}]
        seen.add((self.role, *on_device))
        return run(self, *arguments)

    monkeypatch.setattr(
        train_ppo.Trainer, "__init__", lambda s, *a: trainers.append(s) or make(s, *a)
    )
    monkeypatch.setattr(workers.Worker, "run_micro_batch", looking)
    toy.train(
        toy.ppo,
        "actor.fsdp_config.param_offload=true ref.fsdp_config.param_offload=true",
        "critic.fsdp.optimizer_offload=true",
    )
    assert seen == {("actor", "actor"), ("ref", "ref"), ("critic",)}  # Adam's comes for its step


@pytest.mark.parametrize("recompute", [True, False])
def test_activations_go_to_the_host_and_weights_do_not(toy, monkeypatch, recompute):
    moved, send = [], offload._send_away

    def watching(tensor):
        kept = send(tensor)
        if kept[0].data_ptr() != tensor.data_ptr():
            moved.append(tensor.shape)
        return kept

    monkeypatch.setattr(offload, "_send_away", watching)
    toy.train(
        f"model.enable_activation_offload=true model.enable_gradient_checkpointing={recompute}",
        "trainer.total_training_steps=1",
    )
    assert len(moved) == 2 if recompute else len(moved) > 20  # with it, each block's input alone
    assert (32, 48) not in moved and (48, 32) not in moved


def test_fsdp_gets_its_settings(toy, monkeypatch):
    prefetched, gathered_at_the_head, head = [], [], forward.chunked_statistics
    monkeypatch.setattr(
        FSDPModule, "set_modules_to_forward_prefetch", lambda _, m: prefetched.extend(m)
    )

    def watching(model, hidden, *more):
        if hidden.requires_grad:
            gathered_at_the_head.append(
                not hasattr(model.model.layers[0].mlp.up_proj.weight, "placements")
            )
        return head(model, hidden, *more)

    monkeypatch.setattr(forward, "chunked_statistics", watching)
    toy.train()
    assert not prefetched and set(gathered_at_the_head) == {False}
    gathered_at_the_head.clear()
    toy.train("actor.fsdp_config={forward_prefetch:true,reshard_after_forward:false}")
    assert len(prefetched) == 1 and set(gathered_at_the_head) == {True}
    block = trainer_for(
        toy, "actor.fsdp_config.offload_policy=true"
    ).actor.model.model.model.layers[0]
    state = vars(block._get_fsdp_state())  # torch 2.11 has one group, under another name
    group = state.get("_fsdp_param_group") or state["_fsdp_param_groups"][0]
    assert group.fsdp_params[0].offload_to_cpu


def test_running_out_of_memory_names_the_phase_and_what_to_change(toy, monkeypatch):
    def allocate_too_much(self, steps_done):
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(workers.Actor, "optimizer_step", allocate_too_much)
    with pytest.raises(RuntimeError) as crash:
        toy.train()
    (note,) = crash.value.__notes__
    assert "update_actor" in note and "actor.ppo_max_token_len_per_gpu" in note
    named = re.findall(r"\w+(?:\.\w+)+", " ".join(timing.ADVICE.values()))
    assert set(named) <= schema.settings(config.Config()).keys()


@pytest.mark.slow
def test_blocks_are_compiled_once_for_all_lengths(toy, monkeypatch):
    graphs, compile, counts = [], torch.compile, []
    step = train_ppo.Trainer.step

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    def counting(*arguments):
        progress = step(*arguments)
        counts.append(len(graphs))
        return progress

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f, **more: compile(f, backend=backend, **more))
    monkeypatch.setattr(train_ppo.Trainer, "step", counting)
    changes = "actor.ppo_max_token_len_per_gpu=45 actor.entropy_coeff=0.01"
    run = toy.train(changes, "model.compile=true trainer.total_training_steps=4")
    assert counts == [counts[0]] * 4 and counts[0] > 0
    assert_replays(run)
