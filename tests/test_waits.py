"""The host never waits for the device in a micro-batch, so it can queue the next one meanwhile."""

from types import SimpleNamespace
from unittest import mock

import methods
import pytest
import tiny_mtp
import torch
import waits
from harness import cases
from packed_checks import documented_varlen

import algos
import train_ppo
import workers
from picoverl import distributed
from picoverl.forward import attention

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these stand in for a GPU")

# One step of six micro-batches, each with a group of two samples.
JOB = """trainer.total_training_steps=1 trainer.critic_warmup=0 data.max_response_length=4
    data.train_batch_size=6 rollout.n=2 actor.ppo_mini_batch_size=6 actor.ppo_epochs=1
    actor.use_dynamic_bsz=false actor.ppo_micro_batch_size_per_gpu=2
    critic.use_dynamic_bsz=false critic.ppo_micro_batch_size_per_gpu=2
    actor.use_kl_loss=true actor.entropy_coeff=0.01"""


@pytest.fixture
def counted(toy, monkeypatch):
    """Return a function that trains, and gives each update's waits and micro-batches by role."""
    update, run_micro_batch = workers.Learner.update, workers.Worker.run_micro_batch
    by_role = {}

    def counting_update(worker, *arguments):
        count = by_role[worker.role] = SimpleNamespace(micro_batches=0, inside=[])

        def counting_micro_batch(*arguments):
            before = len(noted.places)
            outputs = run_micro_batch(*arguments)
            count.micro_batches += 1
            count.inside += noted.places[before:]
            return outputs

        def kernel(*args, **kwargs):
            with noted.in_a_kernel():
                return documented_varlen(*args, **kwargs)

        with (
            waits.counting(worker) as noted,
            mock.patch.object(workers.Worker, "run_micro_batch", counting_micro_batch),
            mock.patch.object(attention, "varlen_attn", kernel),
        ):
            metrics = update(worker, *arguments)
        count.all = noted.places
        return metrics

    monkeypatch.setattr(workers.Learner, "update", counting_update)
    monkeypatch.setattr(distributed, "TOKENS_PER_CHUNK", 8)  # the metrics then use the device too

    def train(*changes):
        train_ppo.main(toy.command(*changes))  # `toy.train` would copy the gradients to the host
        return by_role

    return train


def assert_few_waits(by_role, roles=("actor",)):
    assert by_role.keys() == set(roles)
    for count in by_role.values():
        assert count.inside == []
        assert 0 < len(count.all) <= count.micro_batches, count.all


LOSSES = [name for name in methods.JOBS if not name.startswith("estimator")]


@pytest.mark.parametrize("name", cases(LOSSES, ["loss vanilla"]))
def test_every_loss(counted, name):
    assert_few_waits(counted(methods.JOBS[name], JOB))


@pytest.mark.slow
@pytest.mark.parametrize("has_kernel", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_next"])
def test_the_actor_and_the_critic_of_each_kind(counted, toy, monkeypatch, family, has_kernel):
    monkeypatch.setattr(
        attention, "has_varlen_kernel", lambda q, *_: has_kernel and waits.is_on_gpu(q)
    )
    job = f"model.path={toy.family(family)} algorithm.adv_estimator=gae"
    assert_few_waits(counted(JOB, job), ("actor", "critic"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        "model.path={gpt_oss}",
        "model.lora_rank=2",
        "model.dtype=float16",
        "rollout.top_k=5",
        "{teacher} distillation.distillation_loss.loss_mode=forward_kl_topk "
        "distillation.distillation_loss.topk=4",
        "model.path={with_head} model.mtp.enable=true model.mtp.enable_train=true",
        "model.path={qwen3_5}",
        "model.path={qwen3_moe} model_engine=veomni actor.veomni.router_replay.mode=R2 "
        "actor.ppo_epochs=2",
        "algorithm.rollout_correction={{bypass_mode:true,loss_type:reinforce,rollout_is:token}}",
    ],
)
def test_other_settings(counted, toy, changes):
    models = {family: toy.family(family) for family in ("gpt_oss", "qwen3_5", "qwen3_moe")}
    models["with_head"] = tiny_mtp.published(toy)
    by_role = counted(JOB, changes.format(teacher=toy.teacher, **models))
    assert by_role["actor"].micro_batches >= 6 and by_role["actor"].inside == []


@pytest.mark.slow
def test_the_unpacked_pass_waits_once_in_transformers_mask(counted, monkeypatch):
    monkeypatch.setattr("picoverl.forward.model._why_not_packable", lambda _: "a test")
    count = counted(JOB)["actor"]
    assert len(count.inside) <= count.micro_batches == 12


@pytest.mark.slow
def test_a_loss_that_waits_is_noticed(counted, monkeypatch):
    def careless(log_probs, advantages, mask):
        return -advantages * log_probs / mask.any().item()

    loss = algos.Method(careless, ("log_probs", "advantages", "mask"))
    monkeypatch.setitem(algos.LOSSES, "vanilla", loss)
    assert len(counted(JOB)["actor"].inside) == 6


@pytest.mark.parametrize(
    ("expected", "operation"),
    [
        (1, lambda x: x.sum().item()),
        (1, lambda x: bool(x.any())),
        (1, lambda x: x.cpu().tolist()),
        (1, lambda x: x.tolist()),
        (1, lambda x: x.nonzero()),
        (1, lambda x: x[x > 1]),
        (1, lambda x: x[[0, 1]]),
        (1, lambda x: x.repeat_interleave(x)),
        (1, lambda x: torch.ones(2).to(x.device)),
        (1, lambda x: torch.tensor([1], device=x.device)),
        (1, lambda x: torch.zeros(3).copy_(x)),
        (1, lambda x: int(torch.ones(1, device=x.device))),
        (0, lambda x: torch.ones(2).to(x.device, non_blocking=True)),
        (0, lambda x: x[x].repeat_interleave(2).to(x.device, torch.float32)),
        (0, lambda x: torch.ones(2).nonzero().tolist()),
    ],
)
def test_what_counts_as_a_wait(expected, operation):
    with waits.counting(SimpleNamespace(model=torch.nn.Module(), device=None)) as noted:
        operation(torch.arange(3, device=distributed.device()))
    assert len(noted.places) == expected
