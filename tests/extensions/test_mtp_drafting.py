"""Real vLLM drafts with the head, and accepts exactly the drafts that the plain way predicts.

A draft is accepted if and only if it is the token that the sample has there. So the samples and
each step's weights determine vLLM's counts, and a stale or missing head changes them.
"""

import harness
import peft
import pytest
import tiny
import tiny_mtp
import torch
import torch.nn.functional as F
from async_runs import COLOCATED, SEPARATE, WithStaleTokens, resumed_from
from engines import NOT_REPLAYED, VLLM, needs_vllm
from replay import load, policy_of
from tiny_mtp import TRAIN, PlainHead, WithHead, assert_replays_with_head
from transformers import AutoModelForCausalLM

pytestmark = [
    pytest.mark.slow,
    pytest.mark.device,
    needs_vllm,
]

DRAFTS = f"""{VLLM} model.mtp.enable=true model.mtp.enable_rollout=true
    model.mtp.num_speculative_tokens=3 data.max_response_length=24"""
FIRST_RATE = "rollout/spec_first_accept_rate"
EXPECTED_RATE = "actor/mtp_expected_accept_rate"


def pretrained(toy, family):
    """Return a model and a head that have learnt text in which most tokens follow a rule.

    A token follows from the last but one, so the head needs the policy's hidden state.
    """
    folder = toy.root / f"pretrained_{family}"
    if folder.exists():
        return folder
    layers = ["linear_attention", "full_attention"]
    policy = tiny.model(family, num_hidden_layers=2, layer_types=layers, initializer_range=0.1)
    head = PlainHead(policy)
    optimizer = torch.optim.Adam([*policy.parameters(), *head.parameters()], 1e-2)
    for _ in range(200):
        ids = torch.randint(16, (96,))
        for t in range(2, len(ids)):
            if torch.rand(()) < 0.8:
                ids[t] = (ids[t - 2] + 3) % 16
        ids += 6
        state = policy.get_decoder()(ids[None], use_cache=False).last_hidden_state[0]
        loss = F.cross_entropy(policy.lm_head(state[:-1]), ids[1:])
        for depth in (1, 2, 3):  # so that vLLM also goes on from its later drafts
            state = head(policy.get_input_embeddings()(ids[depth:]), state[:-1])
            loss += F.cross_entropy(policy.lm_head(state[:-1]), ids[depth + 1 :])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return tiny_mtp.save(folder, policy, head, stacks_experts=True)


class WithDrafts(WithHead):
    """Before each update, drafts along each sample as vLLM should have."""

    @torch.no_grad()
    def count_drafts(self, samples):
        policy, depth = self.models["actor"], self.mtp["num_speculative_tokens"]
        passes, surprise, variance = [], 0, 0
        for s in samples:
            ids = torch.tensor(s["prompt_ids"] + s["response_ids"])
            hidden = policy.get_decoder()(ids[None], use_cache=False).last_hidden_state[0]
            probs = policy_of(policy, s, self.temperature).probs
            known = len(s["prompt_ids"]) + 1
            while known < len(ids):
                drafts = self.drafts(ids[:known], hidden[: known - 1], depth)
                accepted = 0
                for draft, token in zip(drafts, ids[known:], strict=False):
                    p = probs[known + accepted - len(s["prompt_ids"]), draft]
                    surprise, variance = surprise + int(draft == token) - p, variance + p * (1 - p)
                    if draft != token:
                        break
                    accepted += 1
                # vLLM may have accepted more drafts, after the sample's end.
                passes.append((accepted, depth if known + accepted == len(ids) else accepted))
                known += accepted + 1
        assert abs(surprise) < 4 * variance**0.5, "The samples are not the policy's."
        return torch.tensor(passes, dtype=torch.float64).T

    def drafts(self, ids, hidden, depth):
        """Each draft after the first follows from the head's own last state."""
        policy = self.models["actor"]
        for _ in range(depth):
            state = self.head(policy.get_input_embeddings()(ids[1:]), hidden)[-1:]
            ids, hidden = (
                torch.cat([ids, policy.lm_head(state).argmax(-1)]),
                torch.cat([hidden, state]),
            )
        return ids[-depth:]

    def step(self, step, samples):
        fewest, most = self.count_drafts(samples)
        (line,) = (line for line in self.run.metrics if line["step"] == step and FIRST_RATE in line)
        assert line[FIRST_RATE] == pytest.approx((fewest > 0).double().mean()), "other drafts"
        accepted = line["rollout/spec_accept_length"] - 1
        assert fewest.mean() - 1e-6 <= accepted <= most.mean() + 1e-6
        depth = self.mtp["num_speculative_tokens"]
        assert line["rollout/spec_accept_rate"] == pytest.approx(accepted / depth)
        super().step(step, samples)


def launch(toy, ranks, jobs, resumed):
    """Run the jobs, and the one named by `resumed` again from its first step."""
    folders = {name: toy.folder() for name in [*jobs, "resumed"]}
    jobs = jobs | {"resumed": f"{jobs[resumed]} {resumed_from(harness.Run(folders[resumed]), 1)}"}
    arguments = []
    for name, job in jobs.items():
        fault = [FAULTS[name]] if name in FAULTS else []
        arguments.append([*fault, *toy.arguments(DRAFTS, job, folder=folders[name])])
    result = harness.launch(ranks, arguments, toy.root, script="drafting_jobs.py")
    return {name: harness.Run(folder) for name, folder in folders.items()} | {"log": result.stderr}


FAULTS = {"never sent": "drafter_loaded_only:0", "sent once": "drafter_loaded_only:1"}


def dense(toy):
    if "qwen3_5" in NOT_REPLAYED:
        pytest.skip("these tests need float32")
    return f"model.path={pretrained(toy, 'qwen3_5')} {TRAIN} trainer.save_freq=1"


def adapter_for(toy):
    folder = toy.root / "drafting_adapter"
    if not folder.exists():
        model = load(AutoModelForCausalLM, pretrained(toy, "qwen3_5"))
        targets = ["q_proj", "down_proj"]
        settings = peft.LoraConfig(
            r=3, lora_alpha=1, target_modules=targets, init_lora_weights=False
        )
        peft.get_peft_model(model, settings).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def one_rank(toy):
    jobs = {
        # First, as vLLM makes its process groups once, and one of them only for experts.
        "moe": f"model.path={pretrained(toy, 'qwen3_5_moe')} {TRAIN} "
        "model.mtp.num_speculative_tokens=1",
        "never sent": dense(toy),  # before any run has filled this engine's drafter
        "dense": f"{dense(toy)} data.val_files={toy.data}",
        # In one step, a stale head may happen to get as many drafts accepted as the new one.
        "sent once": f"{dense(toy)} actor.optim.lr=1e-2 trainer.total_training_steps=5",
        "frozen": f"{dense(toy)} model.mtp.enable_train=false",
        "conversations": f"{dense(toy)} {toy.game} data.max_response_length=24",
        "colocated": f"{dense(toy)} {COLOCATED} data.max_response_length=24 rollout.stop=[a]",
        "top-k": f"{dense(toy)} rollout.top_k=3",
        "lora": f"{dense(toy)} model.lora_adapter_path={adapter_for(toy)}",
    }
    return launch(toy, 1, jobs, resumed="dense")


@pytest.fixture(scope="module")
def two_ranks(toy):
    jobs = {"dense": dense(toy)}
    return launch(toy, 2, jobs, resumed="dense")


@pytest.mark.parametrize("name", ["dense", "moe", "frozen", "top-k", "lora"])
def test_vllm_accepts_the_drafts_of_each_steps_head(toy, one_rank, name):
    run = one_rank[name]
    assert_replays_with_head(run, adapter_for(toy) if name == "lora" else None, WithDrafts)
    assert min(run.series(FIRST_RATE)) > 0.4
    assert name == "moe" or min(run.series("rollout/spec_accept_length")) > 2


def test_a_drafter_without_weights_is_seen_and_warned_of(one_rank):
    run = one_rank["never sent"]
    assert_replays_with_head(run)  # nothing else shows it
    with pytest.raises(AssertionError, match="other drafts"):
        WithDrafts(run)
    assert max(run.series(FIRST_RATE)) < 0.1 < 0.4 < min(run.series(EXPECTED_RATE))
    assert one_rank["log"].count("of the head's first drafts") == 1


def test_a_stale_drafter_is_seen(one_rank):
    with pytest.raises(AssertionError, match="other drafts"):
        WithDrafts(one_rank["sent once"])


class WithStaleTokensAndHead(WithStaleTokens, WithHead):
    pass


@pytest.mark.parametrize(
    ("name", "kind"), [("conversations", WithHead), ("colocated", WithStaleTokensAndHead)]
)
def test_other_schedules_draft(one_rank, name, kind):
    assert_replays_with_head(one_rank[name], kind=kind)
    assert min(one_rank[name].series(FIRST_RATE)) > 0.2


def test_two_ranks_draft_and_draw_the_samples_of_one(one_rank, two_ranks):
    assert_replays_with_head(two_ranks["dense"], kind=WithDrafts)
    assert two_ranks["dense"].responses(1) == one_rank["dense"].responses(1)


@pytest.mark.parametrize("ranks", ["one_rank", "two_ranks"])
def test_a_run_that_drafts_resumes_exactly(request, ranks):
    runs = request.getfixturevalue(ranks)
    assert runs["resumed"].rollouts(2) == runs["dense"].rollouts(2)
    assert runs["resumed"].series(FIRST_RATE) == runs["dense"].series(FIRST_RATE)[1:]
    harness.assert_same_tensors(runs["resumed"].state(), runs["dense"].state())


def test_drafts_are_accepted_in_bfloat16_at_every_step(toy):
    job = f"{DRAFTS} model.path={pretrained(toy, 'qwen3_5')} {TRAIN} model.dtype=bfloat16"
    run = toy.launch(1, {"": job})[""]
    assert min(run.series(FIRST_RATE)) > 0.4
    assert max(run.series("rollout_corr/logprob_diff_mean")) < 0.05


def test_a_tensor_parallel_engine_drafts(toy):
    runs = toy.launch(2, {"": f"{DRAFTS} {dense(toy)} rollout.tensor_model_parallel_size=2"})
    assert_replays_with_head(runs[""], kind=WithDrafts)


def test_generating_ranks_draft_and_report_their_rate(toy):
    job = f"{DRAFTS} {dense(toy)} {SEPARATE} rollout.stop=[a] actor.optim.lr=1e-3"
    runs = launch(toy, 2, {"separate": job}, resumed="separate")
    assert_replays_with_head(runs["separate"], kind=WithStaleTokensAndHead)
    rates = runs["separate"].series(FIRST_RATE)
    assert len(rates) > 1 and min(rates) > 0.4  # a step whose groups are ready drafts nothing
    harness.assert_same_tensors(runs["resumed"].state(), runs["separate"].state())
