"""Weights and tokenizers are recognised by their content."""

import json
import shutil

import harness
import pytest
import tiny
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from picoverl import fingerprints
from picoverl.errors import ConfigError
from picoverl.models import weight_files
from picoverl.models.source import ModelSource

STORED = harness.ROOT / "tests/reference/checkpoint_v1/model"


def read(path):
    return ModelSource.read("model.path", str(path))


@pytest.fixture(params=["whole", "sampled"])
def either_size(request, monkeypatch):
    if request.param == "sampled":
        monkeypatch.setattr(fingerprints, "WHOLE_BYTES", 0)
        monkeypatch.setattr(fingerprints, "PIECE_BYTES", 8)


def test_fingerprints_keep_the_values_that_checkpoints_hold(tmp_path, monkeypatch):
    assert read(STORED).fingerprint() == "10c4b9b0fccc784c647e336ead920d6c"
    assert read(STORED).tokenizer_fingerprint() == "692ef624eb1953bb5dfd660fc21b23fe"
    save_file({"w": torch.arange(100_001.0)}, tmp_path / "weights")
    monkeypatch.setattr(fingerprints, "WHOLE_BYTES", 0)
    assert fingerprints.of_weights([tmp_path / "weights"]) == "46ab5b5e146343ed8fa5ae3e2889c3c9"


def test_neither_shards_nor_the_format_count(tmp_path, monkeypatch, either_size):
    model = tiny.model(tie_word_embeddings=True).bfloat16()
    whole = tiny.save(tmp_path / "whole", model)
    for name in ("shards", "pickle"):
        shutil.copytree(whole, tmp_path / name, ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(weight_files, "FILE_BYTES", 4000)
    weight_files.write(
        tmp_path / "shards", reversed(load_file(whole / "model.safetensors").items())
    )
    torch.save(model.state_dict(), tmp_path / "pickle/pytorch_model.bin")
    assert len(weight_files.files_at(str(tmp_path / "shards"))) > 2
    assert len({read(folder).fingerprint() for folder in tmp_path.iterdir()}) == 1


def test_training_any_one_tensor_shows(toy, tmp_path, either_size):
    weights = load_file(toy.model / "model.safetensors")
    found = {read(toy.model).fingerprint()}
    for name, tensor in weights.items():
        save_file(weights | {name: tensor + 1e-6}, tmp_path / "model.safetensors")
        found.add(fingerprints.of_weights([tmp_path / "model.safetensors"]))
    assert len(found) == len(weights) + 1


def test_a_hub_id_has_the_fingerprint_of_its_files(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--someone--toy"
    snapshot = shutil.copytree(toy.model, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    source = read("someone/toy")
    assert source.is_downloaded and source.fingerprint() == read(toy.model).fingerprint()
    (snapshot / "model.safetensors").unlink()
    assert not source.is_downloaded


def test_damaged_weights_are_refused(toy, tmp_path):
    shutil.copytree(toy.model, tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ConfigError, match="model.path: cannot load"):
        read(tmp_path / "model").fingerprint()


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_an_export_takes_nothing_from_a_model_that_was_replaced_meanwhile(toy, tmp_path, family):
    path = shutil.copytree(toy.family(family), tmp_path / "base")
    source = read(path)
    source.fingerprint()
    weights = iter(list(source.policy_weights(seed=0)))
    other = {name: x + 1 for name, x in load_file(path / "model.safetensors").items()}
    (path / "model.safetensors").unlink()
    save_file(other, path / "model.safetensors")
    if source.is_wrapped:
        with pytest.raises(ConfigError, match="no longer holds the model that the run began with"):
            source.save(tmp_path / "out", weights)
    else:
        source.save(tmp_path / "out", weights)
        assert "mtp.fc.weight" not in load_file(tmp_path / "out/model.safetensors")


def test_a_tokenizer_is_its_ids_and_not_its_template(toy, tmp_path):
    source = read(toy.model)
    original = source.tokenizer_fingerprint()
    source.tokenizer.chat_template = "{{ messages[0].content }}"
    source.tokenizer(["a", "bc"], padding=True, truncation=True, max_length=1)
    source.save(tmp_path)
    assert source.tokenizer_fingerprint() == read(tmp_path).tokenizer_fingerprint() == original

    file = tmp_path / "tokenizer.json"
    stored = json.loads(file.read_text())
    vocabulary = stored["model"]["vocab"]
    swapped = stored["model"] | {"vocab": vocabulary | {"a": vocabulary["b"], "b": vocabulary["a"]}}
    for change in ({"model": swapped}, {"normalizer": {"type": "Lowercase"}}):
        harness.write_json(file, stored | change)
        assert (
            fingerprints.of_tokenizer(type(source.tokenizer).from_pretrained(tmp_path)) != original
        )
