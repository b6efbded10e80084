"""float16's loss scale, the float32 head, and FP8 rollouts."""

import functools
from unittest import mock

import harness
import pytest
import tiny
import torch
from async_runs import resumed_from
from engines import VLLM, needs_vllm
from replay import Replay, assert_replays, load, policy_outputs
from transformers import AutoModelForCausalLM

import algos
import rollout
from picoverl.errors import ConfigError
from picoverl.extensions import precision
from picoverl.forward import head

pytestmark = pytest.mark.device

FLOAT16 = "model.dtype=float16"
FP8 = "rollout.quantization=fp8 algorithm.rollout_correction.rollout_is=token"
GAP = "rollout_corr/logprob_diff_mean"


# float16


def gradient_error(run, adapter=None):
    """Return how far the first gradient is from that of the plain replay, which is float32."""
    return harness.relative_error(run.gradients()[0], Replay(run, adapter).gradients["actor"][0])


def starting_at(monkeypatch, scale):
    monkeypatch.setattr(precision, "LossScale", functools.partial(precision.LossScale, scale))


# A loss this small underflows in float16 unless it is scaled.
TINY_LOSS = """actor.loss_agg_mode=seq-mean-token-sum-norm actor.loss_scale_factor=1e6
    trainer.total_training_steps=1"""


def test_float16_follows_the_float32_replay_and_needs_its_scale(toy, monkeypatch):
    run = toy.train(FLOAT16, TINY_LOSS)
    assert gradient_error(run) < 0.01
    assert run.series("actor/loss_scale") == [2**16]
    starting_at(monkeypatch, 1.0)
    assert gradient_error(toy.train(FLOAT16, TINY_LOSS)) > 0.1


def test_an_overflow_repeats_the_mini_batch_and_loses_no_update(toy, monkeypatch):
    # This loss draws random numbers, which a repeat must draw again.
    changes = f"""{FLOAT16} actor.policy_loss.loss_mode=clip_cov actor.policy_loss.clip_cov_lb=-9
        actor.policy_loss.clip_cov_ratio=0.3 trainer.total_training_steps=1"""
    starting_at(monkeypatch, 2.0**22)
    overflowing = toy.train(changes)
    (scale,) = overflowing.series("actor/loss_scale")
    assert scale < 2**22
    assert overflowing.series("actor/skipped_updates") == [0]

    monkeypatch.undo()
    starting_at(monkeypatch, scale)
    harness.assert_same_tensors(toy.train(changes).state(), overflowing.state())


@pytest.mark.slow
def test_the_scale_doubles_and_a_resume_keeps_it(toy, monkeypatch):
    monkeypatch.setattr(precision, "UPDATES_BEFORE_DOUBLING", 3)
    starting_at(monkeypatch, 4.0)
    changes = f"""{FLOAT16} {toy.ppo} actor.ppo_mini_batch_size=4 trainer.critic_warmup=0
        trainer.total_training_steps=7 trainer.save_freq=4"""
    run = toy.train(changes)
    assert run.series("actor/loss_scale") == [4, 4, 4, 8, 8, 8, 16]
    resumed = toy.train(changes, resumed_from(run, 4))
    assert resumed.series("actor/loss_scale") == resumed.series("critic/loss_scale") == [8, 8, 16]
    harness.assert_same_tensors(resumed.state(), run.state())


@pytest.mark.slow
def test_a_gradient_that_no_scale_makes_finite_is_skipped(toy, monkeypatch, capfd):
    actor_loss = algos.actor_loss

    def broken_once(batch, *arguments):
        loss, metrics = actor_loss(batch, *arguments)
        return loss * (torch.nan if batch.policy_version[0] == 0 else 1), metrics

    monkeypatch.setattr(algos, "actor_loss", broken_once)
    starting_at(monkeypatch, 4.0)
    run = toy.train(FLOAT16)
    assert run.series("actor/skipped_updates") == [1, 0]
    assert run.series("actor/loss_scale") == [4]
    assert "no loss scale gives a finite gradient" in capfd.readouterr().err


@pytest.mark.slow
def test_a_model_that_overflows_float16_is_named_as_the_cause(toy, tmp_path):
    model = tiny.model()
    model.model.layers[0].mlp.down_proj.weight.data *= 1e5
    model.model.layers[0].mlp.up_proj.weight.data *= 1e2
    path = tiny.save(tmp_path, model)
    with pytest.raises(ConfigError, match="The engine's logits.*model.dtype=bfloat16"):
        toy.train(FLOAT16, f"model.path={path}")
    teacher = f"{toy.teacher} distillation.teacher_models.teacher_model.model_path={path}"
    with pytest.raises(ConfigError, match="The teacher's logits.*model.dtype=bfloat16"):
        toy.train(FLOAT16, teacher)


@pytest.mark.slow
def test_float16_on_two_ranks(toy):
    # The sum makes a large gradient, which overflows at the first scale.
    jobs = {
        "overflow": "actor.loss_agg_mode=token-sum",
        "small": TINY_LOSS,
        "ddp": "actor.loss_agg_mode=token-sum model_engine=ddp",
        "offload": "actor.loss_agg_mode=token-sum actor.fsdp_config.offload_policy=true",
        "lora": f"model.lora_adapter_path={toy.adapter}",
    }
    one_step = f"{FLOAT16} trainer.total_training_steps=1"
    runs = toy.launch(2, {name: f"{one_step} {job}" for name, job in jobs.items()})
    assert runs["overflow"].series("actor/loss_scale")[0] < 2**16
    for name, run in runs.items():
        assert gradient_error(run, toy.adapter if name == "lora" else None) < 0.01, name


# The float32 head


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_heads_product_is_not_rounded(monkeypatch, has_bias):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 64)
    model = tiny.model().bfloat16()
    layer = model.get_output_embeddings()
    if has_bias:
        layer.bias = torch.nn.Parameter(torch.randn(layer.out_features).bfloat16())
    generator = torch.Generator().manual_seed(0)
    hidden = 10 * torch.randn(7, layer.in_features, generator=generator).bfloat16()
    ids = torch.arange(7)[:, None]

    def results(hidden, log_probs_of):
        hidden = hidden.clone().requires_grad_()
        log_probs = log_probs_of(hidden)
        return [log_probs, *torch.autograd.grad(log_probs.sum(), [hidden, *layer.parameters()])]

    def exact(hidden):
        logits = hidden.double() @ layer.weight.double().T + (layer.bias if has_bias else 0)
        return logits.log_softmax(-1).gather(1, ids)[:, 0].float()

    def chunked(hidden):
        return head.chunked_statistics(model, hidden, ids, head.HeadOptions([]))["log_probs"]

    def whole(hidden):
        return head.head_logits(model, hidden[None])[0].log_softmax(-1).gather(1, ids)[:, 0]

    expected, *gradients = results(hidden, exact)
    assert (chunked(hidden) - expected).abs().max() > 1e-3
    precision.use_float32_head(model)
    for log_probs_of in (chunked, whole):
        actual, *actual_gradients = results(hidden, log_probs_of)
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
        for first, second in zip(actual_gradients, gradients, strict=True):
            assert (first - second).float().norm() < 0.01 * second.float().norm()


def test_a_gpus_product_makes_no_float32_copy_of_the_weight():
    hidden, weight = torch.empty(2, 5, 8, dtype=torch.bfloat16, device="meta")
    with mock.patch.object(torch.Tensor, "float", side_effect=AssertionError):
        logits = precision.Float32Head.product(hidden, weight, None)
    assert logits.dtype == torch.float32


@pytest.fixture(scope="module")
def coarse_head(toy):
    """A model whose logits are all near 200, where bfloat16 has only whole numbers."""
    model = tiny.model("qwen3")
    model.model.embed_tokens.weight.data[:, 0] = 100  # so the last hidden state is nearly constant
    model.model.norm.weight.data[1:] = 4
    model.lm_head.weight.data[:, 0] = 200 / model.config.hidden_size**0.5
    path = tiny.save(toy.root / "coarse_head", model.bfloat16())
    return f"""model.path={path} model.dtype=bfloat16 trainer.total_training_steps=1
        rollout.max_logprob_gap=9"""


def engines_error(run):
    """Return the mean distance of the engine's log-probabilities from float32's."""
    model = load(AutoModelForCausalLM, run.config["model"]["path"])
    errors = []
    for sample in run.rollouts(1):
        exact, _ = policy_outputs(model, sample, run.config["rollout"]["temperature"])
        errors.append(exact.detach() - torch.tensor(sample["rollout_log_probs"]))
    return float(torch.cat(errors).abs().mean())


@pytest.mark.slow
@pytest.mark.parametrize("ranks, engine", [(1, ""), (2, ""), (1, VLLM)])
def test_the_float32_head_reaches_the_engine_and_the_trainer(toy, coarse_head, ranks, engine):
    exact = "model.head_dtype=float32"
    jobs = {"usual": "", "exact": exact, "lora": f"{exact} model.lora_rank=2"}
    runs = toy.launch(ranks, {name: f"{coarse_head} {engine} {job}" for name, job in jobs.items()})
    usual = runs.pop("usual")
    for name, run in runs.items():
        assert engines_error(run) < engines_error(usual) / 5, name
        assert run.series(GAP)[0] < engines_error(usual) / 5, name


@pytest.mark.slow
def test_in_float32_the_head_changes_nothing_and_resumes(toy):
    changes = "model.head_dtype=float32 actor.use_kl_loss=true trainer.save_freq=1"
    run = toy.train(changes)
    assert_replays(run)
    harness.assert_same_tensors(toy.train(changes, resumed_from(run, 1)).state(), run.state())


# FP8 rollouts


class Quantized(Replay):
    """The engine's numbers must be those of a plainly rounded copy of each step's model."""

    def step(self, step, samples):
        engine = load(AutoModelForCausalLM, self.config["model"]["path"])
        engine.load_state_dict(self.models["actor"].state_dict())
        for name, weight in engine.named_parameters():
            if "_proj" in name and "bias" not in name:
                for matrix in weight.data.view(-1, *weight.shape[-2:]):
                    scale = matrix.abs().max() / 448
                    matrix.copy_((matrix / scale).to(torch.float8_e4m3fn).float() * scale)
        for s in samples if step == 1 else ():  # later, the replay's weights may round otherwise
            expected, _ = policy_outputs(engine, s, self.temperature)
            logged = torch.tensor(s["rollout_log_probs"])
            torch.testing.assert_close(logged, expected.detach(), atol=2e-4, rtol=0)
        self.is_exact = False
        super().step(step, samples)


@pytest.mark.parametrize("name", harness.cases(["llama", "qwen3_moe"], quick=["llama"]))
def test_fp8_rollouts_replay_with_their_correction(toy, tmp_path, name):
    run = toy.train(FP8, f"model.path={tiny.save(tmp_path, tiny.model(name))}")
    assert_replays(run, kind=Quantized)


@pytest.mark.slow
def test_fp8_on_two_ranks_and_after_a_resume(toy):
    changes = f"{FP8} trainer.save_freq=1"
    assert_replays(toy.launch(2, {"": changes})[""], kind=Quantized)
    run = toy.train(changes)
    harness.assert_same_tensors(toy.train(changes, resumed_from(run, 1)).state(), run.state())


@pytest.mark.parametrize(
    "changes, words",
    [
        ("rollout.quantization=fp8", "rollout.quantization.*rollout_correction.rollout_is"),
        (f"{FP8} model.lora_rank=2 model.lora.merge=true", "quantization.*model.lora.merge"),
        (f"{FP8} rollout.name=vllm", "rollout.quantization with rollout.name=vllm needs a GPU"),
        (f"{FP8} rollout.name=vllm", "quantization in vLLM needs a 16-bit rollout.dtype"),
    ],
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="for a CPU")
def test_what_fp8_cannot_work_with_is_refused(toy, changes, words):
    with pytest.raises(ConfigError, match=words):
        toy.prepare(changes)


@pytest.mark.slow
def test_an_evaluation_scores_the_weights_that_were_exported(toy, evaluated, monkeypatch):
    run = toy.train(FP8, f"data.val_files={toy.data}")
    monkeypatch.setattr(precision, "rounded_to_fp8", None)
    assert evaluated(run.folder)


@pytest.mark.slow
@needs_vllm
@pytest.mark.parametrize(
    "setting, argument",
    [
        ("rollout.top_k=8", "logprobs_mode=raw_logprobs"),
        ("rollout.top_k=8", "max_logprobs=5"),
        ("model.mtp.enable_rollout=true", "speculative_config.method=ngram"),
        ("model.lora_rank=2", "enable_lora=false"),
        ("", "quantization=fp8_per_block"),
    ],
)
def test_an_argument_of_vllms_that_would_undo_a_setting_is_refused(toy, setting, argument):
    name = argument.replace("=", ".").partition(".")[0]
    with pytest.raises(ConfigError, match=f"vllm.{name} (is decided by|needs rollout.quant)"):
        toy.prepare("rollout.name=vllm", setting, f"rollout.engine_kwargs.vllm.{argument}")


@needs_vllm
def test_the_options_that_vllm_gets(toy, monkeypatch):
    monkeypatch.setattr(rollout.VllmEngine, "start", lambda _: None)
    monkeypatch.setattr(rollout.VllmEngine, "sleep", lambda _: None)
    setup = toy.prepare()
    engine = rollout.VllmEngine(setup.config, setup.policy, None)
    usual = engine.options()
    engine.config = toy.command(
        FP8,
        """model.head_dtype=float32 rollout.engine_kwargs.vllm.hf_overrides.rms_norm_eps=0.1
        rollout.max_num_batched_tokens=777 rollout.tensor_model_parallel_size=2
        rollout.data_parallel_size=4 rollout.expert_parallel_size=8""",
    ).config
    assert engine.config.rollout.expert_parallel_size == 2
    assert engine.options() == usual | {
        "quantization": "fp8_per_tensor",
        "hf_overrides": {"rms_norm_eps": 0.1, "head_dtype": "float32"},
        "max_num_batched_tokens": 777,
        "enable_expert_parallel": True,
    }
