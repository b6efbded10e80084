"""Helpers for the tests that load and export models."""

import json

import pytest
import torch
from replay import load
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import train_ppo
from picoverl import distributed

IDS = torch.arange(5, 45)[None]


def trainer_for(toy, *changes):
    """Load a run's models, without taking a step."""
    setup = toy.prepare(*changes)
    distributed.start(60)
    return train_ppo.Trainer(setup, folder=None)


def copies(weights):
    return {name: tensor.cpu().clone() for name, tensor in weights}


def tensors(folder):
    return load_file(folder / "model.safetensors")


def logits(path):
    return load(AutoModelForCausalLM, path)(IDS).logits.detach()


def config_without_dtype(folder):
    text = (folder / "config.json").read_text()
    return json.loads(text, object_hook=lambda fields: fields | {"dtype": None})


def assert_can_replace(original, exported):
    """Check that an export differs from the original model in its trained tensors alone."""
    before, after = tensors(original), tensors(exported)
    assert before.keys() == after.keys()
    untrained = [name for name in before if "vis" in name or "mtp." in name or "projector" in name]
    assert untrained and all(torch.equal(before[name], after[name]) for name in untrained)
    assert any(not torch.equal(before[name], after[name]) for name in before)
    assert config_without_dtype(original) == config_without_dtype(exported)
    for file in original.glob("*processor*"):
        assert (exported / file.name).read_bytes() == file.read_bytes()


def assert_step_is_the_models_own(run, model):
    """Compare step 1's log-probabilities, the engine's and the trainer's, and its gradient norm."""
    config, losses = run.config, []
    for sample in run.rollouts(1):
        prompt, response = sample["prompt_ids"], sample["response_ids"]
        output = model(input_ids=torch.tensor([prompt + response]), use_cache=False)
        scores = output.logits[0, len(prompt) - 1 : -1] / config["rollout"]["temperature"]
        policy = torch.distributions.Categorical(logits=scores)
        log_probs = policy.log_prob(torch.tensor(response))
        assert sample["rollout_log_probs"] == pytest.approx(log_probs.tolist(), abs=1e-3)
        bonus = config["actor"]["entropy_coeff"] * policy.entropy()
        losses.append(-torch.tensor(sample["advantages"]) * log_probs - bonus)
    assert run.series("rollout_corr/logprob_diff_max")[0] < 1e-3

    torch.cat(losses).mean().backward()
    gradients = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    norm = float(torch.cat(gradients).double().norm())
    assert norm > 1e-3 and run.series("actor/grad_norm")[0] == pytest.approx(norm, rel=1e-3)
