"""Overrides for asynchronous runs, and a plain replay that allows for their stale tokens."""

import copy

import torch
from replay import Replay, assert_replays, policy_outputs, sampled

V1 = "trainer.v1"
GAP = "rollout_corr/logprob_diff_max"
# With these stop strings most responses are short, so that the longer ones are carried over.
LONG = """data.max_response_length=32 trainer.total_training_steps=4 actor.optim.lr=3e-3
    rollout.stop=[a,e,i,o,u,'1','5']"""
COLOCATED = f"{V1}.trainer_mode=colocate_async {LONG}"
SEPARATE = f"""{V1}.trainer_mode=separate_async {LONG} rollout.nnodes=1 rollout.n_gpus_per_node=1
    actor.ppo_mini_batch_size=2 {V1}.separate_async.parameter_sync_step=2
    {V1}.separate_async.num_warmup_batches=2"""


class WithStaleTokens(Replay):
    """Keeps the model of each step, and recomputes each token under its recorded version."""

    def step(self, step, samples):
        versions = vars(self).setdefault("versions", [])
        versions.append(copy.deepcopy(self.models["actor"]))
        for s in samples:
            recorded = sampled(s, s["policy_versions"])
            logged = sampled(s, s["rollout_log_probs"])
            for version in recorded.unique():
                with torch.no_grad():
                    expected, _ = policy_outputs(versions[version], s, self.temperature)
                tokens = recorded == version
                torch.testing.assert_close(logged[tokens], expected[tokens], atol=2e-4, rtol=0)
        self.is_exact = False  # not all of the engine's numbers are the current policy's
        super().step(step, samples)
        self.is_exact = True


def assert_replays_with_stale_tokens(run, adapter=None, is_carried=True):
    """With `is_carried`, also require that some response was paused and carried to a later step."""
    has_stale_token = has_paused_response = False
    for step in range(1, run.config["trainer"]["total_training_steps"] + 1):
        has_fresh_token = False
        for sample in run.rollouts(step):
            versions = sample["policy_versions"]
            has_fresh_token |= step - 1 in versions
            has_stale_token |= versions[0] < step - 1
            has_paused_response |= versions[0] < versions[-1]
        if not has_fresh_token:
            assert not any(GAP in line for line in run.metrics if line["step"] == step)
    assert has_stale_token
    assert has_paused_response or not is_carried
    assert_replays(run, adapter, WithStaleTokens)


def resumed_from(run, step):
    return (
        f"trainer.resume_mode=resume_path trainer.resume_from_path={run.folder}/global_step_{step}"
    )
