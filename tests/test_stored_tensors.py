"""What a model's files hold or declare is used in the model's role, or the run is refused."""

import json
import shutil

import harness
import pytest
import tiny
import torch
from model_checks import IDS, tensors, trainer_for
from safetensors.torch import save_file

from picoverl.errors import ConfigError
from picoverl.models.classifiers import as_classifier
from picoverl.models.source import ModelSource

PPO = "algorithm.adv_estimator=gae trainer.total_training_steps=1"
ROW = torch.linspace(-1, 1, 32)[None]
TRL_HEAD = {"v_head.summary.weight": 0 * ROW, "v_head.summary.bias": torch.tensor([3.0])}
HEADS = {
    "trl": TRL_HEAD,
    "score": {"score.weight": ROW},
    "value_head": {"value_head.weight": ROW},
    "after dropout": {"v_head.1.weight": ROW},
    "language head": {"lm_head.weight": ROW, "lm_head.bias": torch.tensor([3.0])},
    "any name": {"mine.out.weight": ROW, "mine.out.bias": torch.tensor([-2.0])},
}


def changed(original, folder, more_tensors=None, **fields):
    """Copy a model, with more tensors and with other fields in its config."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    save_file(tensors(original) | (more_tensors or {}), folder / "model.safetensors")
    config = json.loads((original / "config.json").read_text())
    harness.write_json(folder / "config.json", config | fields)
    return folder


@torch.no_grad()
def plain_values(head, ids):
    return torch.nn.functional.linear(tiny.model().model(ids)[0][0], *head.values())[:, 0]


def assert_first_values(run, head):
    for sample in run.rollouts(1):
        values = plain_values(head, torch.tensor([sample["prompt_ids"] + sample["response_ids"]]))
        expected = values[len(sample["prompt_ids"]) - 1 : -1].tolist()
        assert sample["values"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", harness.cases(HEADS, ["trl"]))
def test_a_critic_keeps_a_trained_value_head(toy, tmp_path, name):
    architecture = "LlamaForCausalLM" if name == "trl" else "RewardModel"
    changed(toy.model, tmp_path, HEADS[name], architectures=[architecture])
    role = "critic.model" if name == "language head" else "model"  # no policy has such a head
    assert_first_values(toy.train(PPO, f"{role}.path={tmp_path}"), HEADS[name])


@pytest.mark.slow
def test_a_critic_keeps_a_value_head_from_a_file_of_its_own(toy, tmp_path):
    save_file(TRL_HEAD, changed(toy.model, tmp_path) / "value_head.safetensors")
    assert_first_values(toy.train(PPO, f"critic.model.path={tmp_path}"), TRL_HEAD)


@pytest.mark.parametrize("name", HEADS)
def test_a_reward_model_scores_the_last_token_with_a_trained_value_head(toy, tmp_path, name):
    changed(toy.model, tmp_path, HEADS[name], architectures=["RewardModel"])
    source = as_classifier(ModelSource.read("a.key", str(tmp_path)))
    model = source.empty(source.auto_class)
    model.load_state_dict(dict(source.weights(source.auto_class)), assign=True)
    torch.testing.assert_close(model(IDS).logits[0, 0], plain_values(HEADS[name], IDS)[-1])


@pytest.mark.parametrize(
    ("is_classifier", "head", "named"),
    [
        (False, {"score.0.weight": torch.eye(32), "score.2.weight": ROW}, "score.0.weight"),
        (False, {"v_head.dense.weight": torch.eye(32), "v_head.out.weight": ROW}, "v_head.dense"),
        (False, {"score.weight": torch.ones(2, 32)}, "score.weight"),
        (False, TRL_HEAD | {"score.weight": ROW}, "v_head"),
        (True, {"score.bias": torch.ones(1)}, "score.bias"),
        (True, TRL_HEAD, "v_head"),
    ],
)
def test_a_head_that_would_be_lost_is_named(toy, tmp_path, is_classifier, head, named):
    changed(toy.critic if is_classifier else toy.model, tmp_path, head)
    with pytest.raises(ConfigError, match=f"critic.model.path: .* holds .*{named}"):
        toy.prepare(PPO, f"critic.model.path={tmp_path}")
    with pytest.raises(ConfigError, match=f"a.key: .* holds .*{named}"):
        as_classifier(ModelSource.read("a.key", str(tmp_path)))


@pytest.mark.parametrize(
    "key",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.mlp.up_proj.weight_scale_inv",
        "model.layers.1.self_attn.k_scale",
        "model.layers.2.mlp.up_proj.weight",
        "lm_head.bias",
        "model.value_embeds.0.weight",
        "model.output_projector.weight",
    ],
)
def test_a_tensor_that_would_be_left_out_is_named(toy, tmp_path, key):
    changed(toy.model, tmp_path, {key: torch.ones(4)})
    teacher = f"{toy.teacher} distillation.teacher_models.teacher_model.model_path"
    for setting in ("model.path", teacher):
        with pytest.raises(ConfigError, match=f"holds {key}, which LlamaForCausalLM"):
            toy.prepare(f"{setting}={tmp_path}")


def test_a_model_that_is_not_yet_downloaded_is_checked_as_it_loads(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelSource, "is_downloaded", False)
    changed(toy.model, tmp_path, {"lm_head.bias": torch.ones(64)})
    toy.prepare(f"model.path={tmp_path}")
    with pytest.raises(ConfigError, match="holds lm_head.bias"):
        trainer_for(toy, f"model.path={tmp_path}")


def test_what_the_role_has_no_use_for_is_passed_over(toy, tmp_path):
    keys = ["mtp.fc.weight", "model.layers.2.eh_proj.weight", "vision_tower.patch.weight"]
    keys += ["model.layers.0.self_attn.rotary_emb.inv_freq", "score.0.weight"]
    changed(toy.model, tmp_path, {key: torch.ones(4) for key in keys}, num_nextn_predict_layers=1)
    critic = changed(toy.critic, tmp_path / "critic", {"lm_head.weight": torch.ones(64, 32)})
    toy.prepare(PPO, f"model.path={tmp_path} critic.model.path={critic}")
    toy.prepare("model.override_config.num_hidden_layers=1")


@pytest.mark.slow
def test_an_export_with_fewer_layers_has_no_stray_drafting_layer(toy, tmp_path):
    draft = {"model.layers.2.eh_proj.weight": torch.ones(4)}
    changed(toy.model, tmp_path, draft, num_nextn_predict_layers=1)
    run = toy.train(f"model.path={tmp_path} model.override_config.num_hidden_layers=1")
    assert not draft.keys() & tensors(run.folder / "hf").keys()
    toy.prepare(f"model.path={run.folder}/hf")


def test_an_adapter_beside_the_weights_is_not_passed_over(toy, tmp_path):
    shutil.copytree(toy.adapter, changed(toy.model, tmp_path), dirs_exist_ok=True)
    with pytest.raises(ConfigError, match="adapter_config.json"):
        toy.prepare(f"model.path={tmp_path}")
    toy.prepare(f"model.path={tmp_path} model.lora_adapter_path={tmp_path}")


@pytest.mark.parametrize(
    "place",
    [
        "quantization_config",
        "compression_config",
        "text_config.quantization_config",
        "vision_config.quantization_config",
        "hf_quant_config.json",
    ],
)
def test_a_quantization_is_refused_wherever_it_is_declared(toy, tmp_path, place):
    shutil.copytree(toy.family("gemma3"), tmp_path, dirs_exist_ok=True)
    declared = {"quant_method": "fp8"}
    if place.endswith(".json"):
        harness.write_json(tmp_path / place, declared)
    else:
        config = json.loads((tmp_path / "config.json").read_text())
        section, _, name = place.rpartition(".")
        config.get(section, config)[name] = declared
        harness.write_json(tmp_path / "config.json", config)
    with pytest.raises(ConfigError, match=f"is quantized, as its {place} says"):
        toy.prepare(f"model.path={tmp_path}")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_a_quantization_that_is_declared_nowhere_is_refused(toy, tmp_path, dtype):
    key = "model.layers.1.mlp.up_proj.weight"
    changed(toy.model, tmp_path, {key: torch.ones(48, 32).to(dtype)})
    with pytest.raises(ConfigError, match=f"is quantized: its {key} is stored as {dtype}"):
        toy.prepare(f"model.path={tmp_path}")
