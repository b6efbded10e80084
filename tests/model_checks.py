"""Helpers for the tests that load and export models."""

import json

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
