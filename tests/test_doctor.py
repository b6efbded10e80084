"""`picoverl doctor` passes here, and names each thing that is broken."""

import contextlib
import sys

import harness
import pytest
import torch
from engines import needs_vllm

from picoverl import distributed
from picoverl.cli import doctor
from picoverl.engines import vllm_setup
from picoverl.forward import attention, fusing, kernels
from picoverl.run.checkpoints import Checkpoint

pytestmark = pytest.mark.device
STALE = """import rollout
from picoverl.cli import commands
load, seen = rollout.VllmEngine.load, []
rollout.VllmEngine.load = lambda *given: list(given[1]) if seen else seen.append(load(*given))
commands.main()"""


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_it_passes(tmp_path, ranks):
    launcher = harness.torchrun_command(2, "-m") if ranks == 2 else [sys.executable, "-m"]
    result = harness.execute([*launcher, "picoverl", "doctor"], cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    statuses = [line.split()[0] for line in result.stdout.splitlines()[:6]]
    fused = "ok" if torch.cuda.is_available() else "skipped"
    assert statuses == ["ok"] * 3 + [fused, "ok", "ok" if vllm_setup.version() else "skipped"]
    assert f"1 x {ranks} ranks" in result.stdout.partition("```")[2]
    assert ("split over 2 ranks" in result.stdout) == (ranks == 2 and bool(vllm_setup.version()))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@needs_vllm
def test_it_finds_an_engine_that_keeps_its_first_weights(tmp_path):
    result = harness.execute([sys.executable, "-c", STALE, "doctor"], cwd=tmp_path)
    assert result.returncode == 1 and "FAILED  vLLM: rank 0: Engine and trainer" in result.stdout


def in_bfloat16_without_a_mask(q, k, v, bias, options, attend=attention.attend):
    return attend(q, k, v, None if q.dtype == torch.bfloat16 else bias, options)


FAULTS = {
    "nothing": (doctor, "INDENT", doctor.INDENT),
    "versions": (doctor, "_version", lambda _: "0.1"),
    "versions, the driver": (torch.cuda, "device_count", lambda: 1),
    "collectives": (torch.distributed, "all_reduce", lambda tensor: tensor.zero_()),
    "packed pass": (attention, "attend", in_bfloat16_without_a_mask),
    "fused kernels": (fusing, "DEFAULT_DEVICES", ("cpu",)),  # with a compiler that raises
    "save and resume": (Checkpoint, "load", lambda *_: None),
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="some of these faults are a CPU's")
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_fails_its_own_line(fault, tmp_path, monkeypatch, capsys):
    distributed.start(60)
    monkeypatch.setattr(distributed, "exiting_together", contextlib.nullcontext)
    monkeypatch.setattr(vllm_setup, "version", lambda: None)
    monkeypatch.setattr(kernels, "given_up", {})
    monkeypatch.setattr(kernels, "_compiled_call", lambda: 1 / 0)
    monkeypatch.setattr(*FAULTS[fault])
    with contextlib.nullcontext() if fault == "nothing" else pytest.raises(SystemExit, match="1"):
        doctor.doctor(tmp_path)
    lines = capsys.readouterr().out.partition("```")[0].splitlines()
    failed = [index for index, line in enumerate(lines) if line.startswith("FAILED")]
    assert bool(failed) == (fault != "nothing")
    for index in failed[:1]:
        name = fault.partition(",")[0]
        assert lines[index].startswith(f"FAILED  {name}:")
        assert lines[index + 1].strip() == doctor.CHECKS[name][1]
