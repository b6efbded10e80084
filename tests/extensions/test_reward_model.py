"""A sequence classifier as the scorer."""

import math

import pytest
import tiny
import torch
from scoring_helpers import NO_FUNCTION, score

from picoverl.errors import ConfigError
from picoverl.extensions.reward_model import RewardModel

KEY = "reward.reward_model"
SAMPLES = [("#### 18", "18"), ("no", "18"), ("a longer one", "18")]
TEMPLATE = "{% for m in messages %}{{ m.content }}?{% endfor %}"

pytestmark = pytest.mark.device


def saved(folder, model, template=TEMPLATE):
    """Save a model, and return the settings that score with it."""
    path = tiny.save(folder, model, tiny.tokenizer(template=template))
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


def test_a_language_models_value_head_scores_the_last_token(toy, tmp_path):
    model = tiny.classifier()
    language_model = tiny.model(seed=1)
    language_model.model = model.model
    language_model.tie_weights()
    language_model.v_head = torch.nn.ModuleDict({"summary": torch.nn.Linear(32, 1)})
    language_model.v_head.summary.weight = model.score.weight
    expected = plain_logits(model)[:, 0] + language_model.v_head.summary.bias.detach()
    torch.testing.assert_close(scores(toy, saved(tmp_path, language_model)), expected)


def test_with_several_labels_the_score_is_the_named_ones_probability(toy, tmp_path):
    model = tiny.classifier(labels=2)
    settings = saved(tmp_path, model)
    expected = plain_logits(model).softmax(-1)[:, 0]
    torch.testing.assert_close(scores(toy, settings, f"{KEY}.label=LABEL_0"), expected)
    with pytest.raises(ConfigError, match="LABEL_0, LABEL_1"):
        scores(toy, settings)


def test_a_sample_beyond_its_context_is_cut_only_on_request(toy, tmp_path):
    samples, settings = [("x" * 600, "1"), ("x", "1")], saved(tmp_path, tiny.classifier())
    with pytest.raises(RuntimeError, match=f"(?s)row 0.*context of 512.*{KEY}.truncation=left"):
        score(toy, samples, settings)
    assert score(toy, samples, settings, "reward.error_score=0").failure == ["error", ""]
    batch = score(toy, samples, settings, f"{KEY}.truncation=left")
    assert batch.score_parts["reward_model_truncated"].tolist() == [1, 0]


def test_limits_that_allow_such_a_sample_are_refused(toy, tmp_path):
    model = tiny.classifier()
    model.config.max_position_embeddings = 28  # the longest prompt has 16 tokens in the template
    settings = saved(tmp_path, model)
    toy.prepare(settings, "data.max_response_length=12")
    with pytest.raises(ConfigError, match="16 tokens and a response of 13.*context of 28"):
        toy.prepare(settings, "data.max_response_length=13")
    toy.prepare(settings, f"data.max_response_length=13 {KEY}.truncation=left")


def test_an_output_that_is_not_finite_is_a_failure_of_its_sample(toy, tmp_path):
    model = tiny.classifier()
    logits = plain_logits(model)[:, 0]
    model.get_input_embeddings().weight.data[tiny.TOKENS.index("g")] = math.nan
    settings = saved(tmp_path, model)
    batch = score(toy, SAMPLES, NO_FUNCTION, settings, "reward.error_score=-9", source="gsm8k")
    assert batch.failure == ["", "", "error"]
    torch.testing.assert_close(batch.scores.float(), torch.tensor([*logits[:2], -9]))


def for_each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


WRITE = "{{ m.role[0] }}:{{ m.content }}?"
ALTERNATE = (
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('no') }}{% endif %}"
)
TWO_ROLES = "u:be kind\n\nq?a:call?u:one\n\ntwo?a:done?"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (WRITE, "s:be kind?u:q?a:call?t:one?t:two?a:done?"),
        ("{% if m.role != 'system' %}" + WRITE + "{% endif %}", TWO_ROLES),
        ("{% if m.role != 'tool' %}" + WRITE + "{% endif %}", TWO_ROLES),
        (ALTERNATE + WRITE, TWO_ROLES),
    ],
)
def test_every_message_reaches_the_model(toy, tmp_path, body, expected):
    model = tiny.classifier()
    scorer = RewardModel(toy.command(saved(tmp_path, model, for_each_message(body))).config)
    parts = [{"type": "text", "text": "be "}, {"type": "text", "text": "kind"}]
    prompt = [{"role": "system", "content": parts}, {"role": "user", "content": "q"}]
    turns = [("assistant", "call"), ("tool", "one"), ("tool", "two"), ("assistant", "done")]
    ids = scorer._ids(prompt, [{"role": role, "content": text} for role, text in turns])
    assert tiny.tokenizer().decode(ids) == expected


def test_a_template_that_loses_the_response_is_refused(toy, tmp_path):
    with pytest.raises(ConfigError, match="leaves out a message with the role assistant"):
        toy.prepare(saved(tmp_path, tiny.classifier(), "{{ messages[0].content }}"))


@pytest.mark.slow
@torch.no_grad()
def test_on_two_ranks_each_conversation_is_scored_whole(toy, tmp_path):
    model = tiny.classifier()
    only_two = for_each_message("{% if m.role != 'system' %}{{ m.content }}{% endif %}")
    messages = [{"role": "system", "content": "be kind"}, {"role": "user", "content": "q"}]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.row(messages)] * 4)
    changes = f"{NO_FUNCTION} {saved(tmp_path / 'model', model, only_two)} data.train_files={rows}"
    for sample in toy.launch(2, {"run": changes})["run"].rollouts(1):
        ids = [x for x in sample["response_ids"] if x not in (tiny.EOS, tiny.END) and x < 60]
        text = "be kind\n\nq" + tiny.tokenizer().decode(ids)
        ids = tiny.tokenizer()(text, add_special_tokens=False)["input_ids"]
        assert sample["score"] == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-5)


def test_a_language_model_is_refused(toy, tmp_path):
    with pytest.raises(ConfigError, match="no sequence classifier"):
        scores(toy, saved(tmp_path, tiny.model()))
