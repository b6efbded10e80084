"""A sequence classifier as the scorer."""

import pytest
import tiny
import torch
from scoring_helpers import NO_FUNCTION, score

from picoverl.errors import ConfigError

KEY = "reward.reward_model"
SAMPLES = [("#### 18", "18"), ("no", "18"), ("a longer one", "18")]
TEMPLATE = "{% for m in messages %}{{ m.content }}?{% endfor %}"

pytestmark = pytest.mark.device


def saved(folder, model):
    """Save a model, and return the settings that score with it."""
    path = tiny.save(folder, model, tiny.tokenizer(template=TEMPLATE))
    return f"{KEY}.enable=true {KEY}.model_path={path}"


def scores(toy, *changes):
    return score(toy, SAMPLES, NO_FUNCTION, *changes, source="gsm8k").scores.float()


@torch.no_grad()
def plain_logits(model):
    tokenizer = tiny.tokenizer()
    logits = []
    for response, _ in SAMPLES:
        ids = tokenizer(f"#### 18?{response}?", add_special_tokens=False)["input_ids"]
        logits.append(model(torch.tensor([ids])).logits)
    return torch.cat(logits)


def test_the_score_is_its_logit_alone_or_added_to_the_rule(toy, tmp_path):
    model = tiny.classifier()
    settings, logits = saved(tmp_path, model), plain_logits(model)[:, 0]
    torch.testing.assert_close(scores(toy, settings), logits)
    added = scores(toy, settings, f"{KEY}.add_rule_reward=true {KEY}.weight=0.5")
    torch.testing.assert_close(added, torch.tensor([1, 0, 0]) + logits / 2)


def test_with_several_labels_the_score_is_the_named_ones_probability(toy, tmp_path):
    model = tiny.classifier(labels=2)
    settings = saved(tmp_path, model)
    expected = plain_logits(model).softmax(-1)[:, 0]
    torch.testing.assert_close(scores(toy, settings, f"{KEY}.label=LABEL_0"), expected)
    with pytest.raises(ConfigError, match="LABEL_0, LABEL_1"):
        scores(toy, settings)


def test_a_sample_beyond_its_context_is_cut_and_counted(toy, tmp_path):
    batch = score(toy, [("x" * 600, "1"), ("x", "1")], saved(tmp_path, tiny.classifier()))
    assert batch.score_parts["reward_model_truncated"].tolist() == [1, 0]


def test_a_language_model_is_refused(toy, tmp_path):
    with pytest.raises(ConfigError, match="no sequence classifier"):
        scores(toy, saved(tmp_path, tiny.model()))
