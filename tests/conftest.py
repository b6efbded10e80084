import functools
import gc
import itertools
import json
import os
import shutil
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")  # else vLLM's float32 attention is TF32
_cache = tempfile.TemporaryDirectory(prefix="picoverl-tests-")
os.environ["HF_DATASETS_CACHE"] = _cache.name
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# The tests start more ranks than there are cores. Collectives are then several times as fast if a
# thread that wakes does not preempt another. Every process that starts from here inherits this.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import picoverl  # noqa: F401, E402  # before the libraries whose telemetry it turns off

# isort: split
import harness  # noqa: E402
import pytest  # noqa: E402
import tiny  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

from picoverl.runner import calls  # noqa: E402

gc.freeze()  # else each full collection goes through all that the libraries above have made
gc.set_threshold(50_000)
calls.FIRST_PAUSE = 0.01
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def hangups_are_not_ignored():
    """A run respects `nohup`, which would fail the tests of hangups under `nohup make test`."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    longest = ("test_vllm", "test_ranks", "test_checkpoints", "test_failures", "test_structure")
    items.sort(key=lambda item: item.path.stem not in longest)


class Toy:
    """A tiny model, a critic and prompts on disk, and the arguments that train on them."""

    def __init__(self, root):
        self.root = root
        self.model = tiny.save(root / "model")
        self.critic = tiny.save(root / "critic", tiny.classifier())
        self.data = tiny.write_rows(root / "train.jsonl", tiny.prompts())
        self.numbers = itertools.count()

    def folder(self):
        return self.root / f"run{next(self.numbers)}"

    def arguments(self, *changes, folder=None):
        """Each of `changes` holds one or more overrides, with spaces between them."""
        folder = folder or self.folder()
        # At the usual eps, Adam turns a gradient entry that is 0 but for rounding into a full step,
        # in a direction that depends on the machine.
        base = f"""actor.optim.eps=1e-5 critic.optim.eps=1e-5
            model.path={self.model} model.dtype=float32 rollout.name=hf rollout.n=3
            rollout.temperature=0.8 algorithm.adv_estimator=grpo actor.optim.lr=1e-3
            data.train_files={self.data} data.train_batch_size=4 actor.ppo_mini_batch_size=4
            data.max_prompt_length=32 data.max_response_length=12 trainer.total_training_steps=2
            reward.custom_reward_function.path={harness.SCORERS} reward.num_workers=0
            trainer.save_freq=-1
            trainer.default_local_dir={folder} trainer.rollout_data_dir={folder}/rollouts"""
        return " ".join([base, *changes]).split()

    def train(self, *changes, folder=None):
        return harness.train(self.arguments(*changes, folder=folder))

    def command(self, *changes):
        import config

        return config.from_command_line(self.arguments(*changes))

    def prepare(self, *changes):
        import train_ppo

        return train_ppo.prepare(self.command(*changes))

    def launch(self, ranks, jobs, stages=harness.ROOT):
        """`jobs` maps names to overrides. Returns the runs by name."""
        folders = {name: self.folder() for name in jobs}
        arguments = [self.arguments(jobs[name], folder=folders[name]) for name in jobs]
        harness.launch(ranks, arguments, self.root, stages)
        return {name: harness.Run(folder) for name, folder in folders.items()}

    def family(self, name):
        """A model as it would be published: with a draft head, and a wrapper with a processor."""
        path = self.root / "families" / name
        if not path.exists():
            file = tiny.save(path, tiny.model(name)) / "model.safetensors"
            save_file(load_file(file) | {"mtp.fc.weight": torch.randn(4, 4)}, file)
            if name in tiny.WRAPPERS:
                harness.write_json(path / "preprocessor_config.json", {"patch_size": 4})
        return path

    @functools.cached_property
    def adapter(self):
        """A saved adapter that already changes the model. A fresh one would hide a bad merge."""
        import peft

        settings = peft.LoraConfig(
            r=3,
            lora_alpha=5,
            target_modules=["q_proj", "down_proj"],
            init_lora_weights=False,
            lora_dropout=0.5,
        )
        peft.get_peft_model(tiny.model(), settings).save_pretrained(self.root / "adapter")
        return self.root / "adapter"

    @property
    def game(self):
        """Conversations of one to four turns, some of which are cut off."""
        return f"""data.max_response_length=40 rollout.multi_turn.enable=true
            rollout.multi_turn.environment.path={harness.ROOT}/tests/environments.py
            rollout.multi_turn.max_assistant_turns=4 rollout.multi_turn.max_turn_length=7"""

    @functools.cached_property
    def caller(self):
        """A model with whole tool calls among its tokens, so that it makes some by chance."""
        calls = [f'{{"name": "add", "arguments": {{"a": 1, "b": {b}}}}}' for b in (1, 2, 3, "")]
        words = tiny.tokenizer(
            tokens=[*tiny.TOKENS, *(f"<tool_call>{c}</tool_call>" for c in calls)]
        )
        path = tiny.save(self.root / "caller", tiny.model(max_position_embeddings=1024), words)
        return f"model.path={path} data.max_prompt_length=900"

    @functools.cached_property
    def teacher(self):
        path = tiny.save(self.root / "teacher", tiny.model("qwen2", seed=5))
        return (
            f"distillation.enabled=true distillation.teacher_models.teacher_model.model_path={path}"
        )

    @property
    def ppo(self):
        """PPO with all that carries state, or that is weighted by a count."""
        return f"""algorithm.adv_estimator=gae algorithm.gamma=0.95 algorithm.lam=0.9
            critic.model.path={self.critic} critic.optim.lr=1e-3 critic.cliprange_value=0.02
            actor.ppo_mini_batch_size=3 actor.entropy_coeff=0.02 algorithm.use_kl_in_reward=true
            algorithm.kl_ctrl.type=adaptive algorithm.kl_ctrl.kl_coef=0.2
            algorithm.kl_ctrl.horizon=20
            trainer.critic_warmup=2 trainer.total_training_steps=3"""


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return Toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def play(toy, tmp_path):
    import conversations

    return conversations.player(toy, tmp_path)


@pytest.fixture
def evaluated(capfd):
    """Return a function that runs `picoverl eval`, and returns what it prints."""
    from picoverl.cli.evaluate import evaluate

    def run(*arguments):
        capfd.readouterr()
        evaluate(list(map(str, arguments)))
        return json.loads(capfd.readouterr().out)

    return run


@pytest.fixture
def second_release(tmp_path, monkeypatch):
    """Work in a folder with the files that the second release's stored configs name.

    Return `stored`, which holds that release's runs.
    """
    reference = harness.ROOT / "tests" / "reference"
    shutil.copytree(reference / "release_v2", tmp_path / "stored")
    shutil.copytree(reference / "checkpoint_v1" / "model", tmp_path / "model")
    shutil.copy(reference / "checkpoint_v1" / "train.jsonl", tmp_path)
    shutil.copy(harness.SCORERS, tmp_path)
    shutil.copy(harness.ROOT / "tests" / "environments.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "stored"


@pytest.fixture(scope="session")
def gsm8k():
    if "PICOVERL_SHARED" not in os.environ:
        pytest.skip("set PICOVERL_SHARED to a folder that holds gsm8k/*.jsonl")
    return Path(os.environ["PICOVERL_SHARED"]) / "gsm8k"
