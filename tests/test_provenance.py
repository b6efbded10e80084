"""A run and its checkpoints record which code made them."""

import hashlib
import json
import subprocess
import sys
from types import SimpleNamespace

import harness
import pytest

import picoverl
from picoverl.run import provenance


def test_each_job_is_recorded_and_a_resume_says_what_changed(toy, capsys, monkeypatch):
    folder = toy.train("trainer.save_freq=1 trainer.total_training_steps=1").folder
    (first,) = harness.read_jsonl(folder / "code.jsonl")
    assert harness.read_jsonl(folder / "global_step_1/code.jsonl") == [first]
    assert (first["from_step"], first["version"]) == (0, picoverl.__version__)
    assert harness.ROOT.samefile(first["folder"])
    for name in ("algos.py", "picoverl/run/provenance.py"):
        content = (harness.ROOT / name).read_bytes()
        assert first["files"][name] == hashlib.sha256(content).hexdigest()

    edited = first | {"version": "9", "files": first["files"] | {"algos.py": "edited"}}
    del edited["from_step"]
    monkeypatch.setattr(provenance, "running_code", lambda: edited)
    toy.train("trainer.save_freq=1", folder=folder)
    errors = capsys.readouterr().err
    assert f"the code's version was {picoverl.__version__} and is now 9" in errors
    assert "the code has changed in algos.py\n" in errors
    for path in (folder, folder / "global_step_2"):
        assert harness.read_jsonl(path / "code.jsonl") == [first, edited | {"from_step": 1}]
    assert provenance.changes_since(folder / "global_step_2") == []


def test_a_missing_or_damaged_record_stops_nothing(tmp_path):
    assert provenance.changes_since(tmp_path) == []
    job = {"from_step": 3, "files": {}}
    (tmp_path / "code.jsonl").write_bytes(b"\xff\n[]\n{}\n" + json.dumps(job).encode() + b"\n{")
    assert provenance.read(tmp_path) == [job]


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_commit_is_named_only_if_it_holds_the_stage_files(tmp_path, monkeypatch, is_committed):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    loop = tmp_path / "train_ppo.py"
    loop.write_text("")
    git("init", "--quiet")
    if is_committed:
        git("add", loop.name)
    git("commit", "--quiet", "--allow-empty", "--no-gpg-sign", "--message=first")
    monkeypatch.setitem(sys.modules, "train_ppo", SimpleNamespace(__file__=str(loop)))
    code = provenance.running_code()
    assert code["folder"] == str(tmp_path.resolve())
    assert code["commit"] == (git("rev-parse", "HEAD").strip() if is_committed else None)
