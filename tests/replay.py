"""Repeats a run from its rollout files the plain way, sharing no code with the trainer.

One sequence at a time, the model's own logits, Python loops, and no FSDP.
"""

import re
import statistics

import peft
import plain_methods as plain
import scorers
import torch
import transformers
from harness import relative_error
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer


def load(auto_class, path):
    if type(transformers.AutoConfig.from_pretrained(path)) not in auto_class._model_mapping:
        auto_class = transformers.AutoModelForImageTextToText
    model = auto_class.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not re.search("vision_tower|visual|projector", name))
    return model.eval()


def sampled(sample, per_token):
    """As if the observations were not there."""
    return torch.as_tensor(per_token)[torch.tensor(sample["response_mask"]).bool()]


def unfiltered(sample):
    """As if there were no top-k or top-p."""
    if "sequences" in sample:
        sample = sample | {"sequences": list(map(unfiltered, sample["sequences"]))}
    return {key: value for key, value in sample.items() if key != "kept_ids"}


def in_order_of_turns(sample, of_sequence):
    """Join the values at the sampled tokens of an agent's sequences."""
    values = torch.cat([of_sequence(each) for each in sample["sequences"]])
    turns = torch.cat([sampled(each, each["turns"]) for each in sample["sequences"]])
    return values[turns.argsort(stable=True)]


def policy_of(model, sample, temperature):
    if "sequences" in sample:
        logits = in_order_of_turns(sample, lambda each: policy_of(model, each, temperature).logits)
        return torch.distributions.Categorical(logits=logits, validate_args=False)
    prompt, response = sample["prompt_ids"], sample["response_ids"]
    logits = model(torch.tensor([prompt + response]), use_cache=False).logits
    logits = logits[0, len(prompt) - 1 : -1]
    if "kept_ids" in sample:
        is_kept = torch.zeros(logits.shape, dtype=torch.bool)
        for row, ids in zip(is_kept, sample["kept_ids"], strict=True):
            row[ids] = True
        logits = logits.masked_fill(~is_kept, -torch.inf)
    logits = sampled(sample, logits)
    return torch.distributions.Categorical(logits=logits / temperature, validate_args=False)


def policy_outputs(model, sample, temperature):
    policy = policy_of(model, sample, temperature)
    return policy.log_prob(sampled(sample, sample["response_ids"])), policy.entropy()


def value_outputs(critic, sample):
    if "sequences" in sample:
        return in_order_of_turns(sample, lambda each: value_outputs(critic, each))
    hidden = critic.model(torch.tensor([sample["prompt_ids"] + sample["response_ids"]]))[0]
    return sampled(sample, critic.score(hidden)[0, len(sample["prompt_ids"]) - 1 : -1, 0])


def aggregate(rows, mode, longest, groups):
    if mode == "prompt-mean-token-mean":
        by_group = {}
        for group, row in zip(groups, rows, strict=True):
            by_group.setdefault(group, []).extend(row)
        return torch.stack([torch.stack(x).mean() for x in by_group.values() if x]).mean()
    if mode == "token-mean":
        return torch.cat(rows).mean()
    rows = [row for row in rows if len(row)]
    if mode == "seq-mean-token-mean":
        return torch.stack([row.mean() for row in rows]).mean()
    divisors = {"token-sum": 1, "seq-mean-token-sum": len(rows)}
    return torch.cat(rows).sum() / divisors.get(mode, len(rows) * longest)


@torch.no_grad()
def greedy_score(model, sample, config, scorer=scorers.compute_score):
    tokenizer, ids = AutoTokenizer.from_pretrained(config["model"]["path"]), []
    stops = model.generation_config.eos_token_id
    while len(ids) < config["data"]["max_response_length"] and not set(ids) & set(stops):
        ids.append(int(model(torch.tensor([sample["prompt_ids"] + ids])).logits[0, -1].argmax()))
    text = tokenizer.decode([i for i in ids if i < len(tokenizer) and i not in stops])
    return scorer(sample["data_source"], text, sample["gts"])["score"]


def load_policy(config, adapter):
    model = load(AutoModelForCausalLM, config["model"]["path"])
    return (
        peft.PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()
        if adapter
        else model
    )


class Replay:
    """With LoRA, `adapter` is the folder of the adapter that the run started from."""

    def __init__(self, run, adapter=None):
        self.run, self.config = run, run.config
        config = self.config
        self.temperature = config["rollout"]["temperature"]
        self.correction = config["algorithm"]["rollout_correction"]
        self.is_exact = config["rollout"]["dtype"] == "float32"  # the engine, that is
        self.models = {"actor": load_policy(config, adapter)}
        self.reference = load_policy(config, adapter)
        distillation = config["distillation"]
        self.distilling = distillation["enabled"] and distillation["distillation_loss"]
        self.has_rewards = not self.distilling or self.distilling["use_task_rewards"]
        self.teachers = {
            each.get("key"): load(AutoModelForCausalLM, each["model_path"])
            for each in (distillation["teacher_models"].values() if self.distilling else ())
        }
        if config["algorithm"]["adv_estimator"] == "gae" and self.has_rewards:
            path = config["critic"]["model"]["path"]
            self.models["critic"] = load(AutoModelForSequenceClassification, path)
        self.optimizers = {role: self.optimizer(role, x) for role, x in self.models.items()}
        self.first_weights = {role: self.weights(role) for role in self.models}
        self.gradients = {role: [] for role in self.models}
        self.kl_coef = config["algorithm"]["kl_ctrl"]["kl_coef"]
        self.metrics = []
        for step in range(1, config["trainer"]["total_training_steps"] + 1):
            self.step(step, run.rollouts(step))

    def optimizer(self, role, model):
        options = {
            key: self.config[role]["optim"][key] for key in ("lr", "betas", "eps", "weight_decay")
        }
        return torch.optim.AdamW(model.parameters(), **options)

    def named(self, role):
        """The parameters under the trainer's names."""
        parameters = self.models[role].named_parameters()
        if role == "actor":
            return {
                f"model.{name.removeprefix('base_model.model.')}": p
                for name, p in parameters
                if p.requires_grad
            }
        return {name.replace("score.", "head."): p for name, p in parameters}

    def weights(self, role):
        return {name: p.detach().clone() for name, p in self.named(role).items()}

    def step(self, step, samples):
        self.correct(samples)
        with torch.no_grad():
            for s in samples:
                s["old"], s["entropy"] = policy_outputs(self.models["actor"], s, self.temperature)
                s["ref"], _ = policy_outputs(self.reference, unfiltered(s), self.temperature)
                s["old kl"] = self.unfiltered_log_probs(s, s["old"]) - s["ref"]
                s["sum_pi_squared"] = (
                    policy_of(self.models["actor"], s, self.temperature).probs.square().sum(1)
                )
                engine = sampled(s, s["rollout_log_probs"])
                if self.is_exact:
                    torch.testing.assert_close(engine, s["old"], atol=2e-4, rtol=0)
                if self.correction["bypass_mode"]:
                    s["old"], s["old kl"] = engine, engine - s["ref"]
        entropies = [s.get("entropy before rejection", s["entropy"]) for s in samples]
        self.metrics.append({"actor/entropy": torch.cat(entropies).mean()})
        self.rewards(samples)
        if self.has_rewards:
            self.gae(samples) if "critic" in self.models else self.estimate(samples)
            if self.config["algorithm"]["adv_estimator"] in plain.WHITENED:
                self.whiten(samples)
        for s in samples:
            s.setdefault("A", torch.zeros_like(s["r"]))
            torch.testing.assert_close(sampled(s, s["advantages"]), s["A"], atol=2e-4, rtol=0)
        if "critic" in self.models:
            self.update("critic", samples, lambda mini: list(map(self.critic_loss, mini)))
        if step >= self.config["trainer"]["critic_warmup"]:
            self.update("actor", samples, self.actor_loss)

    @torch.no_grad()
    def correct(self, samples):
        """Single turns only. The file's mask is what rejection has left."""
        cfg, gaps = self.correction, []
        if cfg["bypass_mode"] or not (cfg["rollout_is"] or cfg["rollout_rs"]):
            return
        for s in samples:
            whole = s | {"response_mask": [1] * len(s["response_ids"])}
            old, entropy = policy_outputs(self.models["actor"], whole, self.temperature)
            s["entropy before rejection"] = entropy
            gaps.append(old - torch.tensor(s["rollout_log_probs"]))
            assert plain.kept(gaps[-1], cfg).tolist() == s["response_mask"]
        for s, weights in zip(samples, plain.importance_weights(gaps, cfg), strict=True):
            s["w"] = sampled(s, weights)

    def unfiltered_log_probs(self, s, log_probs):
        if "kept_ids" not in s:
            return log_probs
        return policy_outputs(self.models["actor"], unfiltered(s), self.temperature)[0]

    def rewards(self, samples):
        algorithm, control = self.config["algorithm"], self.config["algorithm"]["kl_ctrl"]
        for s in samples:
            s["r"] = -self.kl_coef * algorithm["use_kl_in_reward"] * s["old kl"]
            s["r"] += sampled(s, self.token_rewards(s))
            s["total"] = float(s["r"].sum()) + s["score"]
            s["r"][-1:] += s["score"]
        if control["type"] == "adaptive":
            kl = statistics.mean(float(s["old kl"].mean()) for s in samples)
            error = max(-0.2, min(0.2, kl / control["target_kl"] - 1))
            self.kl_coef *= 1 + error * len(samples) / control["horizon"]

    def token_rewards(self, s):
        return torch.zeros(len(s["response_ids"]))

    def estimate(self, samples):
        cfg = self.config["algorithm"]
        for s in samples if cfg["adv_estimator"] == "remax" else ():
            s["greedy_score"] = greedy_score(self.models["actor"], s, self.config)
        for s in samples:
            s["A"] = plain.advantage(s, samples, cfg) * torch.ones_like(s["r"])

    @torch.no_grad()
    def gae(self, samples):
        gamma, lam = self.config["algorithm"]["gamma"], self.config["algorithm"]["lam"]
        for s in samples:
            s["V"] = value_outputs(self.models["critic"], s)
            torch.testing.assert_close(sampled(s, s["values"]), s["V"], atol=2e-4, rtol=0)
            deltas = s["r"] + gamma * torch.cat([s["V"][1:], torch.zeros(1)]) - s["V"]
            discounts = (gamma * lam) ** torch.arange(len(deltas))
            s["A"] = torch.stack(
                [deltas[t:] @ discounts[: len(deltas) - t] for t in range(len(deltas))]
            )
            s["R"] = s["A"] + s["V"]

    def whiten(self, samples):
        everything = torch.cat([s["A"] for s in samples])
        variance = everything.var() if len(everything) > 1 else 0
        for s in samples:
            s["A"] = (s["A"] - everything.mean()) / (variance + 1e-8) ** 0.5

    def actor_loss(self, mini):
        """Each sample's token losses."""
        cfg, correction = self.config["actor"], self.correction
        name = cfg["policy_loss"]["loss_mode"]
        for s in mini:
            s["new"], s["H"] = policy_outputs(self.models["actor"], s, self.temperature)
        if correction["bypass_mode"]:
            name = {"ppo_clip": "vanilla", "reinforce": "gpg"}[correction["loss_type"]]
            gaps = [s["new"].detach() - s["old"] for s in mini]
            for s, gap, w in zip(
                mini, gaps, plain.importance_weights(gaps, correction), strict=True
            ):
                s["w"], s["kept"] = w if name == "gpg" else 1, plain.kept(gap, correction)
        losses = [
            -plain.gain(name, s, mini, cfg) * s.get("w", 1) + self.other_terms(s) for s in mini
        ]
        return [loss[s.get("kept", ...)] for s, loss in zip(mini, losses, strict=True)]

    def other_terms(self, s):
        cfg, log_probs = self.config["actor"], self.unfiltered_log_probs(s, s["new"])
        k3 = (s["ref"] - log_probs).exp() - (s["ref"] - log_probs) - 1
        loss = cfg["use_kl_loss"] * cfg["kl_loss_coef"] * k3 - cfg["entropy_coeff"] * s["H"]
        if not self.distilling:
            return loss
        ratio = (s["new"] - s["old"]).exp()
        return loss + self.distillation_loss(unfiltered(s), log_probs, ratio)

    def distillation_loss(self, s, log_probs, ratio):
        cfg, teacher = self.distilling, self.teachers.get(None) or self.teachers[s["data_source"]]
        with torch.no_grad():
            taught = policy_of(teacher, s, 1.0)
        gap = log_probs - taught.log_prob(sampled(s, s["response_ids"]))
        kl = {"k1": gap, "k2": gap**2 / 2, "k3": ((-gap).exp() + gap - 1).clamp(max=10)}
        if cfg["loss_mode"].endswith("topk"):
            own = policy_of(self.models["actor"], s, self.temperature).logits
            top, ids = taught.logits[:, : own.shape[1]].topk(cfg["topk"])
            top, own = (
                x.clamp(min=cfg["log_prob_min_clamp"] or -1e9) for x in (top, own.gather(1, ids))
            )
            kl["forward_kl_topk"] = (top.exp() * (top - own)).sum(1).relu()
            p, q = (torch.cat([x.exp(), 1 - x.exp().sum(1, keepdim=True)], 1) for x in (own, top))
            kl["reverse_kl_topk"] = (p * (p / q).log()).sum(1)
        limit = cfg["loss_max_clamp"] or 1e9
        loss = kl[cfg["loss_mode"]].clamp(-limit, limit)
        if cfg["use_policy_gradient"] and cfg["policy_loss_mode"] == "gpg":
            loss = loss.detach() * s["new"]
        elif cfg["use_policy_gradient"]:
            clips = (cfg["clip_ratio_low"], cfg["clip_ratio_high"], 3)
            loss = -plain.clipped_gain(ratio, -loss.detach(), *clips)
        return loss * (cfg["distillation_loss_coef"] if self.has_rewards else 1)

    def critic_loss(self, s):
        reach = self.config["critic"]["cliprange_value"]
        values = value_outputs(self.models["critic"], s)
        clipped = s["V"] + (values - s["V"]).clamp(-reach, reach)
        return torch.maximum((values - s["R"]) ** 2, (clipped - s["R"]) ** 2) / 2

    def mini_batches(self, samples, prompts):
        size = prompts * self.config["rollout"]["n"]
        return [samples[start : start + size] for start in range(0, len(samples), size)]

    def update(self, role, samples, token_losses):
        cfg, longest = self.config[role], self.config["data"]["max_response_length"]
        norms, losses = [], []
        for _ in range(cfg["ppo_epochs"]):
            for mini in self.mini_batches(samples, cfg["ppo_mini_batch_size"]):
                rows = token_losses(mini)
                scale, groups = cfg["loss_scale_factor"] or longest, [s["group"] for s in mini]
                loss = aggregate(rows, cfg["loss_agg_mode"], scale, groups)
                loss.backward()
                named = self.named(role)
                self.gradients[role].append({name: p.grad.clone() for name, p in named.items()})
                norms.append(
                    torch.nn.utils.clip_grad_norm_(named.values(), cfg["optim"]["clip_grad"])
                )
                losses.append(loss.detach())
                self.optimizers[role].step()
                self.optimizers[role].zero_grad()
        self.metrics[-1][f"{role}/grad_norm"] = torch.stack(norms).mean()
        if role == "critic":
            self.metrics[-1]["critic/vf_loss"] = torch.stack(losses).mean()


def assert_replays(run, adapter=None, kind=Replay):
    """`kind` is a subclass that has a fork's edit."""
    replay, state = kind(run, adapter), run.state()
    for role, expected in replay.gradients.items():
        errors = [relative_error(*pair) for pair in zip(run.gradients(role), expected, strict=True)]
        # After the first update, Adam has magnified the rounding in the smallest gradients.
        assert errors[0] < 1e-5 and max(errors) < 2e-4, (role, errors)
        first = replay.first_weights[role]
        moved = {name: state[f"{role}/weight/{name}"] - first[name] for name in first}
        should_move = {name: x - first[name] for name, x in replay.weights(role).items()}
        assert relative_error(moved, should_move) < 2e-3, role
    steps = [line for line in run.metrics if line["step"]]
    for line, expected in zip(steps, replay.metrics, strict=True):
        for name, value in expected.items():
            assert abs(line[name] - value) <= 2e-4 * value, name
        gap = line.get("rollout_corr/logprob_diff_max", 0)  # a step with no fresh token has none
        assert (gap < 1e-4) == replay.is_exact

    exported = load(AutoModelForCausalLM, run.folder / "hf")
    sample = unfiltered(run.rollouts(1)[0])
    trained, base, actual = (
        policy_outputs(model, sample, 1.0)[0]
        for model in (replay.models["actor"], replay.reference, exported)
    )
    assert (actual - trained).abs().max() < 1e-3 < (actual - base).abs().max()
    if adapter:
        apart = policy_outputs(load_policy(run.config, run.folder / "hf/adapter"), sample, 1.0)[0]
        assert (apart - actual).abs().max() < 1e-4
