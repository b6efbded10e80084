"""Models whose sizes differ by layer, or whose outputs depend on a sequence's length."""

import sys

import harness
import pytest
import tiny
import tiny_families
from engines import VLLM, needs_vllm
from model_checks import assert_step_is_the_models_own, config_without_dtype, trainer_for

from picoverl.errors import ConfigError
from picoverl.models import roles, sizes

ONE_STEP = "trainer.total_training_steps=1 rollout.ignore_eos=true actor.entropy_coeff=0.1"
SHORT, LONG = [1.0] * 16, [4.0] * 16


def phi3(switch, short_factor=SHORT, long_factor=LONG):
    rope = {"rope_type": "longrope", "short_factor": short_factor, "long_factor": long_factor}
    return tiny_families.model(
        "phi3",
        hidden_size=128,
        num_hidden_layers=2,
        initializer_range=0.1,
        original_max_position_embeddings=switch,
        rope_parameters=rope,
    )


def gemma4():
    """Its full-attention layers have a larger head, and fewer key-value heads."""
    changes = {"head_dim": 64, "global_head_dim": 128, "initializer_range": 0.05}
    return tiny_families.model("gemma4_text", enable_moe_block=False, num_experts=None, **changes)


# LongRoPE. The toy's samples have 20 to 32 tokens, and its limits add up to 44.


@pytest.mark.parametrize(("switch", "factor"), [(24, LONG), (44, SHORT)])
def test_longrope_has_one_set_of_factors_for_the_whole_run(toy, tmp_path, capsys, switch, factor):
    run = toy.train(ONE_STEP, f"model.path={tiny.save(tmp_path, phi3(switch))}")
    assert_step_is_the_models_own(run, phi3(switch, factor, factor))
    assert config_without_dtype(run.folder / "hf") == config_without_dtype(tmp_path)
    notes = capsys.readouterr().err
    assert ("original_max_position_embeddings" in notes) == (factor is LONG)
    assert "unpacked" not in notes


@pytest.mark.slow
@needs_vllm
def test_vllm_agrees_on_longrope_whatever_its_own_limit(toy, tmp_path):
    jobs = {}
    for switch in (24, 44):
        path = tiny.save(tmp_path / str(switch), phi3(switch))
        limit = "rollout.engine_kwargs.vllm.max_model_len=64"
        jobs[switch] = f"{VLLM} {ONE_STEP} {limit} model.path={path}"
    runs = toy.launch(1, jobs)
    assert_step_is_the_models_own(runs[24], phi3(24, LONG, LONG))
    assert_step_is_the_models_own(runs[44], phi3(44, SHORT, SHORT))


# Sparse attention


@pytest.mark.parametrize("family", harness.cases(["deepseek_v32", "glm_moe_dsa"], ["glm_moe_dsa"]))
def test_engine_and_trainer_pick_the_same_keys_among_equal_ones(toy, tmp_path, family):
    """With two heads, about a quarter of an indexer's scores are exactly 0."""
    model = tiny_families.model(family, index_n_heads=2)
    job = f"{ONE_STEP} rollout.n=2 data.train_batch_size=2 actor.ppo_mini_batch_size=2"
    run = toy.train(job, f"model.path={tiny.save(tmp_path, model)}")
    assert run.series("rollout_corr/logprob_diff_max")[0] < 1e-4


# Sizes by layer


@pytest.mark.slow
def test_gemma4_trains_with_heads_of_two_sizes(toy, tmp_path):
    job = f"{ONE_STEP} model.path={tiny.save(tmp_path, gemma4())}"
    assert_step_is_the_models_own(toy.train(job), gemma4())
    assert_step_is_the_models_own(toy.launch(2, {"two ranks": job})["two ranks"], gemma4())


@pytest.mark.slow
@needs_vllm
def test_gemma4_trains_on_vllm(toy, tmp_path):
    job = f"{VLLM} {ONE_STEP} model.path={tiny.save(tmp_path, gemma4())}"
    assert_step_is_the_models_own(toy.launch(1, {"vllm": job})["vllm"], gemma4())


def test_the_cache_is_counted_layer_by_layer():
    config = tiny_families.config_of("gemma4_text", head_dim=64, global_head_dim=128)
    assert sizes.head_counts(config) == [(4, 2), (4, 1)]
    sliding, full = 2 * 2 * 64, 2 * 1 * 128
    assert sizes.cache_elements_per_token(config) == 2 * sliding + 2 * full
    # The window is 6, and the last two layers use the keys and values of the first two.
    assert sizes.min_cache_elements(config, 100) == 6 * sliding + 100 * full


# Refusals


@pytest.mark.slow
@needs_vllm
def test_a_family_that_vllm_lacks_is_refused_without_a_traceback(toy, tmp_path):
    path = tiny.save(tmp_path, tiny_families.model("gpt_neo"))
    arguments = toy.arguments(VLLM, f"model.path={path}")
    result = harness.execute([sys.executable, "train_ppo.py", *arguments])
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "rollout.name=hf" in result.stderr and "GPTNeoForCausalLM" in result.stderr


def test_an_encoder_is_refused_whatever_its_size(toy, tmp_path, monkeypatch):
    job = f"model.path={tiny.save(tmp_path, tiny_families.model('bert', is_decoder=False))}"
    with pytest.raises(ConfigError, match="model.path: BertLMHeadModel is not causal"):
        toy.prepare(job)
    monkeypatch.setattr(roles, "MAX_PARAMETERS_TO_TRY", 0)
    toy.prepare(job)
    with pytest.raises(ConfigError, match="BertLMHeadModel is not causal"):
        trainer_for(toy, job)
