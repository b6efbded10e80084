"""Two machines, as network namespaces with their own names: under torchrun, and under Slurm."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import harness
import psutil
import pytest
from harness import ROOT, Run, assert_same_tensors
from safetensors.torch import load_file

pytestmark = pytest.mark.slow
ADDRESSES = {"alpha": "10.77.0.1", "beta": "10.77.0.2"}
STEPS = 12
JOB = f"""trainer.total_training_steps={STEPS} reward.custom_reward_function.name=patient
    data.val_files=[] actor.use_kl_loss=false"""


class Machines:
    def __init__(self, folder):
        self.folder, self.started, self.holders = folder, [], {}

    def connect(self):
        self.hosts_file = self.folder / "hosts"
        listed = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        self.hosts_file.write_text(f"127.0.0.1 localhost\n{listed}")
        for name in ADDRESSES:
            script = 'hostname "$0" && mount --bind "$1" /etc/hosts && echo && exec sleep 3600'
            command = ["unshare", "-n", "-u", "-m", "sh", "-c", script, name, self.hosts_file]
            self.started.append(subprocess.Popen(command, stdout=subprocess.PIPE))
            if not self.started[-1].stdout.readline():
                pytest.skip("this machine allows no namespaces")
            self.holders[name] = str(self.started[-1].pid)
        pair = f"ip link add wire type veth peer name wire netns {self.holders['beta']}"
        self.run("alpha", *pair.split())
        for name, address in ADDRESSES.items():
            script = (
                f"ip link set lo up && ip address add {address}/24 dev wire && ip link set wire up"
            )
            self.run(name, "sh", "-c", script)

    def start(self, name, *command, cwd=ROOT, output=None, **variables):
        enter = ["nsenter", "-t", self.holders[name], "-n", "-u", "-m", f"--wd={cwd}"]
        env = harness.environment() | {"OMP_NUM_THREADS": "1"} | variables
        for variable in ("GLOO_SOCKET_IFNAME", "VLLM_HOST_IP"):
            env.pop(variable, None)
        output = output or (self.folder / f"{name}.log").open("a")
        options = {"env": env, "stdout": output, "stderr": subprocess.STDOUT, "text": True}
        self.started.append(subprocess.Popen([*enter, *map(str, command)], **options))
        return self.started[-1]

    def run(self, name, *command, **options):
        process = self.start(name, *command, output=subprocess.PIPE, **options)
        output = process.communicate(timeout=60)[0]
        assert process.returncode == 0, output
        return output

    def torchrun(self, arguments):
        launcher = f"""{sys.executable} -m torch.distributed.run --nnodes=2 --nproc_per_node=1
            --rdzv-backend=c10d --rdzv-endpoint=alpha:29500 --rdzv-id=test train_ppo.py"""
        return [self.start(name, *launcher.split(), *arguments) for name in ADDRESSES]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()


def kill(process):
    if process.poll() is None:
        harness.survivors(
            [*psutil.Process(process.pid).children(True), psutil.Process(process.pid)], 0
        )


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture
def machines(tmp_path):
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs unshare, nsenter and ip")
    made = Machines(tmp_path)
    try:
        made.connect()
        yield made
    finally:
        for process in reversed(made.started):
            kill(process)


@pytest.fixture(scope="module")
def unbroken(toy):
    return weights(toy.launch(2, {"": JOB})[""].folder)


def weights(folder):
    return load_file(folder / "hf/model.safetensors")


def test_a_bad_file_on_one_machine_is_named_on_both(toy, machines, tmp_path):
    (tmp_path / "bad.jsonl").write_text("{oops\n")
    machines.run("beta", "mount", "--bind", tmp_path / "bad.jsonl", toy.data)
    assert [agent.wait(150) for agent in machines.torchrun(toy.arguments(JOB))] == [1, 1]
    for name in ADDRESSES:
        assert f"error: On beta: {toy.data}, row 1: not valid JSON" in machines.log(name)


def test_a_name_that_leads_to_loopback_is_refused(toy, machines, tmp_path):
    (tmp_path / "own").write_text(f"127.0.1.1 beta\n{ADDRESSES['alpha']} alpha\n")
    machines.run("beta", "mount", "--bind", tmp_path / "own", "/etc/hosts")
    agents = machines.torchrun(toy.arguments(JOB))
    assert [agent.wait(150) for agent in agents] == [1, 1]
    assert "GLOO_SOCKET_IFNAME" in machines.log("alpha") + machines.log("beta")


def test_when_a_machine_dies_the_other_ends_and_the_run_resumes(toy, machines, unbroken):
    folder = toy.folder()
    arguments = toy.arguments(JOB, "trainer.save_freq=2", folder=folder)
    alpha, beta = machines.torchrun(arguments)
    wait_until((folder / "global_step_2").exists, 200)
    kill(beta)
    assert alpha.wait(90) == 1 and "A rank is gone" in machines.log("alpha")
    assert not (folder / "hf").exists()
    assert [agent.wait(300) for agent in machines.torchrun(arguments)] == [0, 0]
    assert_same_tensors(weights(folder), unbroken)


SLURM = """ClusterName=test
SlurmctldHost=alpha
AuthType=auth/none
CredType=cred/none
SlurmUser={user}
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/control.pid
SlurmdPidFile={folder}/%n.pid
SelectType=select/cons_tres
ReturnToService=2
NodeName=alpha,beta CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def slurm(machines, tmp_path):
    """Runs a command on the first machine. Jobs are slow while the file `gate` exists."""
    if not shutil.which("slurmctld"):
        pytest.skip("needs slurmctld, slurmd and sbatch")
    (tmp_path / "slurm.conf").write_text(
        SLURM.format(folder=tmp_path, user=psutil.Process().username())
    )
    (tmp_path / "state").mkdir()
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "train_ppo.py").symlink_to(ROOT / "train_ppo.py")
    (gate := tmp_path / "gate").touch()
    options = {"SLURM_CONF": str(tmp_path / "slurm.conf"), "RANKS": "1", "GATE": str(gate)}
    machines.start("alpha", "slurmctld", "-D", **options)
    for name in ADDRESSES:
        machines.start(name, "slurmd", "-D", **options)
    time.sleep(5)
    yield lambda *command: machines.run("alpha", *command, cwd=tmp_path, **options)
    machines.start("alpha", "scancel", "--partition=all", **options).wait()
    wait_until(lambda: not machines.run("alpha", "squeue", "--noheader", **options), 60)


def submit(slurm, arguments, *options):
    script = ROOT / "examples/slurm.sh"
    return slurm("sbatch", "--gpus-per-node=0", "--parsable", *options, script, *arguments).strip()


def test_under_slurm_a_machines_death_ends_the_job_and_the_run_resumes(
    toy, machines, slurm, unbroken, tmp_path
):
    def is_on_beta(process):
        with suppress(psutil.Error, OSError):
            is_ours = f"trainer.default_local_dir={folder}" in process.cmdline()
            return is_ours and os.path.samefile(f"/proc/{process.pid}/ns/net", beta)

    folder, beta = toy.folder(), f"/proc/{machines.holders['beta']}/ns/net"
    arguments = toy.arguments(JOB, "trainer.save_freq=1", folder=folder)
    job = submit(slurm, arguments)
    wait_until((folder / "global_step_1").exists, 200)
    harness.survivors(list(filter(is_on_beta, psutil.process_iter())), 0)
    wait_until(lambda: "=FAILED" in slurm("scontrol", "show", "job", job), 120)
    assert "beta" in (tmp_path / f"slurm-{job}.out").read_text() and not (folder / "hf").exists()
    (tmp_path / "gate").unlink()
    job = submit(slurm, arguments)
    wait_until(lambda: "=COMPLETED" in slurm("scontrol", "show", "job", job), 300)
    assert_same_tensors(weights(folder), unbroken)


def test_the_manuals_script_saves_requeues_and_resumes(toy, slurm, unbroken, tmp_path):
    folder = toy.folder()
    job = submit(slurm, toy.arguments(JOB, folder=folder), "--time=4", "--signal=B:USR1@150")
    wait_until(lambda: "Restarts=1" in slurm("scontrol", "show", "job", job), 240)
    assert len(list(folder.glob("global_step_*"))) == 1 and not (folder / "hf").exists()
    (tmp_path / "gate").unlink()
    # Slurm holds a requeued job back for two minutes.
    wait_until(lambda: "=COMPLETED" in slurm("scontrol", "show", "job", job), 420)
    assert "Stopped by SIGTERM" in (tmp_path / f"slurm-{job}.out").read_text()
    assert_same_tensors(weights(folder), unbroken)
    assert Run(folder).series("step") == list(range(1, STEPS + 1))
