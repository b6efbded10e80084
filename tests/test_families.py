"""Hybrid, sink and wrapped models, through whole runs. test_vllm.py has them on vLLM."""

import json
import shutil
from unittest import mock

import harness
import pytest
import tiny
import torch
import transformers
from harness import assert_same_tensors
from model_checks import IDS, assert_can_replace, logits, tensors
from replay import assert_replays
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText

from picoverl.cli.export import export
from picoverl.errors import ConfigError
from picoverl.models.source import ModelSource

pytestmark = pytest.mark.device
ALL_FAMILIES = sorted({*tiny.RECENT, *tiny.WRAPPERS})
QUICK_FAMILIES = ("qwen3_5", "gpt_oss", "gemma3")  # recurrent layers, sinks and sliding windows


@pytest.mark.parametrize("family", harness.cases(ALL_FAMILIES, QUICK_FAMILIES))
def test_a_run_replays_and_its_export_can_replace_the_original(toy, family, capsys, tmp_path):
    run = toy.train(f"model.path={toy.family(family)} trainer.save_freq=2")
    assert "unpacked forward pass" not in capsys.readouterr().err
    assert_replays(run)
    assert_can_replace(toy.family(family), run.folder / "hf")
    export(run.folder / "global_step_2", tmp_path / "hf")
    assert_can_replace(toy.family(family), tmp_path / "hf")
    assert_same_tensors(tensors(tmp_path / "hf"), tensors(run.folder / "hf"))


@pytest.mark.parametrize("family", harness.cases(["qwen3_5", "gpt_oss"], ["qwen3_5"]))
def test_conversations_replay(toy, family):
    assert_replays(toy.train(f"model.path={toy.family(family)}", toy.game))


@pytest.mark.parametrize("family", harness.cases(["qwen3_5", "gemma3"], ["gemma3"]))
def test_ppo_and_a_teacher_take_a_wrapper_too(toy, family):
    path = toy.family(family)
    run = toy.train(
        f"""model.path={path} algorithm.adv_estimator=gae actor.use_kl_loss=true
        distillation.enabled=true distillation.teacher_models.a.model_path={path}"""
    )
    assert len(run.series("critic/vf_loss")) == 2
    assert not [name for name in run.state() if "vis" in name]


@pytest.mark.parametrize("is_tied", harness.cases([True, False], [False]))
def test_a_head_is_tied_as_its_wrapper_has_it(toy, tmp_path, is_tied):
    config = tiny.model("qwen3_5").config
    config.tie_word_embeddings, config.text_config.tie_word_embeddings = is_tied, not is_tied
    whole = AutoModelForImageTextToText.from_config(config).eval()
    run = toy.train(f"model.path={tiny.save(tmp_path, whole)} actor.optim.lr=0")
    assert (logits(run.folder / "hf") - whole(IDS).logits).abs().max() < 1e-4


@pytest.mark.slow
def test_a_checkpoint_that_holds_the_tower_still_resumes_and_exports(toy, tmp_path):
    """The first release kept Gemma 3's tower among the trained weights."""
    path, folder = shutil.copytree(toy.family("gemma3"), tmp_path / "model"), toy.folder()
    job = f"model.path={path} trainer.save_freq=1"
    with mock.patch("picoverl.models.wrappers.remove_towers"):
        toy.train(job, "trainer.total_training_steps=1", folder=folder)
    assert_same_tensors(toy.train(job, folder=folder).state(), toy.train(job).state())
    export(folder / "global_step_1", tmp_path / "with")
    assert_can_replace(path, tmp_path / "with")
    shutil.rmtree(path)
    export(folder / "global_step_1", tmp_path / "without")
    assert torch.equal(logits(tmp_path / "with"), logits(tmp_path / "without"))


@pytest.mark.slow
def test_an_export_asks_for_a_tower_that_has_moved(toy, tmp_path):
    path = shutil.copytree(toy.family("qwen3_5"), tmp_path / "model")
    checkpoint = toy.train(f"model.path={path} trainer.save_freq=2").folder / "global_step_2"
    moved = path.rename(tmp_path / "moved")
    with pytest.raises(ConfigError, match="--base: .* a vision tower"):
        export(checkpoint, tmp_path / "hf")
    export(checkpoint, tmp_path / "hf", base=str(moved))
    assert_can_replace(moved, tmp_path / "hf")


def test_experts_that_are_stored_as_one_tensor_are_exported_as_one(toy, tmp_path):
    """As in the published Qwen3.5, whereas transformers saves one for each expert."""
    path = shutil.copytree(toy.family("qwen3_5_moe"), tmp_path / "model")
    save_file(tiny.model("qwen3_5_moe").state_dict(), path / "model.safetensors")
    assert any(name.endswith("experts.gate_up_proj") for name in tensors(path))
    assert_can_replace(path, toy.train(f"model.path={path}").folder / "hf")


def test_gpt_oss_is_read_from_mxfp4(toy, tmp_path):
    path, generator = shutil.copytree(toy.family("gpt_oss"), tmp_path / "model"), torch.Generator()
    stored, expected = tensors(path), {}
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # of E2M1, whose top bit is the sign
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        powers = torch.randint(-6, -3, codes.shape[:3], generator=generator)
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        stored[f"{name}_scales"] = (powers + 127).byte()
        values = magnitudes[codes % 8] * (1 - 2 * (codes // 8)) * 2.0 ** powers[..., None]
        expected[name] = values.flatten(2).mT
    save_file(stored, path / "model.safetensors")
    config = json.loads((path / "config.json").read_text())
    harness.write_json(
        path / "config.json", config | {"quantization_config": {"quant_method": "mxfp4"}}
    )
    exported = toy.train(f"model.path={path} actor.optim.lr=0").folder / "hf"
    after = tensors(exported)
    assert after.keys() == tensors(toy.family("gpt_oss")).keys()
    assert_same_tensors({name: after[name] for name in expected}, expected)
    assert json.loads((exported / "config.json").read_text()) == config


YARN = {"factor": 4.0, "original_max_position_embeddings": 128}


def overridden(path, changes):
    source = ModelSource.read("model.path", str(path), override_config=changes)
    return source.text_config


@pytest.mark.parametrize("family", harness.cases(["qwen2", "qwen3_5", "gemma3"], ["qwen2"]))
def test_yarn_is_switched_on_by_either_key(toy, family):
    path, found = toy.family(family), []
    for key in ("type", "rope_type"):
        rope = YARN | {key: "yarn"}
        words = [f"model.override_config.rope_scaling.{name}={rope[name]}" for name in rope]
        job = f"model.path={path} actor.optim.lr=0 trainer.total_training_steps=1"
        found.append(logits(toy.train(job, *words).folder / "hf"))
    assert torch.equal(*found) and (found[0] - logits(path)).abs().max() > 1e-2


@pytest.mark.parametrize(
    "changes",
    [
        {"rms_norm_eps": 0.5, "rope_theta": 7.0, "rope_scaling": YARN | {"type": "yarn"}},
        {"rope_scaling": YARN | {"type": "yarn"}, "rope_theta": 7.0, "rms_norm_eps": 0.5},
        {"rms_norm_eps": 0.5, "rope_parameters": YARN | {"rope_type": "yarn", "rope_theta": 7.0}},
    ],
)
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5", "gemma3"])
def test_overrides_reach_the_language_model(toy, family, changes):
    spellings = [changes]
    if family in tiny.WRAPPERS:
        spellings.append({"text_config": changes})
    for spelling in spellings:
        config = overridden(toy.family(family), spelling)
        rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        assert (config.rms_norm_eps, rope["rope_theta"], rope["rope_type"]) == (0.5, 7.0, "yarn")


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("qwen2", {"rope_scaling": YARN}, "without a rope_type"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factr": 2}}, "factr.*factor"),
        ("qwen2", {"rope_scaling": {"type": "yearn", "factor": 2.0}}, "yearn"),
        ("qwen2", {"sliding_window": 4}, "sliding_window.*None"),
        ("qwen3_5", {"text_config": {"rms_norm_ep": 1}}, "text_config.rms_norm_ep"),
        ("gemma3", {"slidng_window": 1}, "slidng_window.*sliding_window"),
        ("gpt2", {"rope_scaling": YARN | {"type": "yarn"}}, "rope_scaling"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(toy, family, changes, named):
    with pytest.raises(ConfigError, match=named):
        overridden(toy.family(family), changes)


def test_a_window_is_switched_on_and_scaling_off(toy):
    changes = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    config = overridden(toy.family("qwen2"), changes)
    assert config.layer_types == ["full_attention", "sliding_attention"]
    assert transformers.AutoConfig.from_pretrained(toy.family("gpt_oss")).rope_parameters["factor"]
    rope = overridden(toy.family("gpt_oss"), {"rope_scaling": None}).rope_parameters
    assert rope["rope_type"] == "default" and "factor" not in rope
