"""Every causal language model of the installed transformers trains, or is refused with the reason.

A tiny model of each family takes one step, which is compared with the model's own forward pass.
The outcome must be the one in the table of docs/models.md, so a new family fails until it is there.
"""

import importlib.util
import math
import re

import harness
import peft
import pytest
import tiny
import tiny_families
import torch
import transformers
from model_checks import IDS, assert_step_is_the_models_own, tensors
from packaging.version import Version
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from picoverl.errors import ConfigError

ONE_STEP = """trainer.total_training_steps=1 data.train_batch_size=2 actor.ppo_mini_batch_size=2
    data.shuffle=false data.max_response_length=8 rollout.n=2 rollout.ignore_eos=true
    actor.entropy_coeff=0.1"""


def outcomes_in_the_manual():
    section = (harness.ROOT / "docs/models.md").read_text().partition("\n## Families\n")[2]
    outcomes = {}
    for outcome, families in re.findall(r"^\| (.*?) \| (`.*) \|$", section.split("\n## ")[0], re.M):
        outcomes |= dict.fromkeys(re.findall(r"`(.*?)`", families), outcome)
    return outcomes


OUTCOMES = outcomes_in_the_manual()
if Version(transformers.__version__) < Version("5.24"):
    OUTCOMES |= {"codegen": "unpacked", "gptj": "unpacked"}
REFUSED = [name for name in tiny_families.ALL if OUTCOMES.get(name, "").startswith("refused")]
TRAINED = [name for name in tiny_families.ALL if name not in REFUSED]


def test_the_manual_lists_every_family():
    assert set(tiny_families.ALL) - OUTCOMES.keys() == set()


@pytest.mark.parametrize("family", harness.cases(TRAINED, ["gemma4_text"]))
def test_a_step_is_the_models_own(toy, tmp_path, capsys, family):
    model = tiny_families.model(family)
    run = toy.train(ONE_STEP, f"model.path={tiny.save(tmp_path, model)}")
    assert_step_is_the_models_own(run, model)
    assert tensors(run.folder / "hf").keys() == tensors(tmp_path).keys()

    notes, outcome = capsys.readouterr().err, "packed"
    if "unpacked forward pass" in notes:
        outcome = "unpacked, with no cache" if "runs it without one" in notes else "unpacked"
    assert outcome == OUTCOMES.get(family)


@pytest.mark.slow
@pytest.mark.parametrize("family", TRAINED)
def test_a_step_runs_in_bfloat16(toy, tmp_path, family):
    tiny.save(tmp_path, tiny_families.model(family).bfloat16())
    run = toy.train(ONE_STEP, f"model.path={tmp_path} model.dtype=bfloat16")
    assert 0 < run.series("actor/grad_norm")[0] < math.inf


@pytest.mark.parametrize("family", harness.cases(TRAINED, ["nemotron_h"]))
def test_lora_and_a_critic_train_with_their_defaults(toy, tmp_path, family):
    tiny.save(tmp_path, tiny_families.model(family))
    changes = "model.lora_rank=4 actor.optim.lr=1e-2 algorithm.adv_estimator=gae"
    run = toy.train(ONE_STEP, f"model.path={tmp_path}", changes)
    assert run.series("critic/grad_norm")[0] > 0

    def loaded(path):
        auto_class = AutoModelForImageTextToText if family == "emu3" else AutoModelForCausalLM
        return auto_class.from_pretrained(path, attn_implementation="eager")

    @torch.no_grad()
    def logits(model):
        return model(input_ids=IDS, use_cache=False).logits

    base = loaded(tmp_path)
    before, merged = logits(base), logits(loaded(run.folder / "hf"))
    apart = logits(peft.PeftModel.from_pretrained(base, run.folder / "hf/adapter"))
    assert (apart - merged).abs().max() < 1e-3 * (merged - before).abs().max()


@pytest.mark.parametrize("family", harness.cases(REFUSED, ["gemma4_assistant"]))
def test_the_check_refuses_the_others_with_the_reason(toy, tmp_path, family):
    if family == "gemma3n" and importlib.util.find_spec("timm"):
        pytest.skip("it is refused only without timm")
    tiny_families.config_of(family).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    reason = OUTCOMES[family].removeprefix("refused: ")
    with pytest.raises(ConfigError, match=f"^model.path: .*{reason}"):
        toy.train(f"model.path={tmp_path} --check")
