"""The console, the loggers, warnings, validation statistics, the report and the profiler."""

import base64
import html.parser
import json
import math
import re
import shutil
import signal
import struct
import sys

import harness
import pytest
import tiny
import torch

import rollout
import train_ppo
from picoverl.cli import report
from picoverl.errors import ConfigError
from picoverl.forward.model import FlopCounter
from picoverl.forward.packing import Pack
from picoverl.metrics import loggers, summaries, validation
from picoverl.run.monitor import Health

NASTY = "<script>document.title='run'</script><img src=x>$^$\x1b[2J"


@pytest.fixture(scope="module")
def watched(toy):
    rows = [tiny.row(f"{i}+", str(i), NASTY if i < 2 else "toy") for i in range(6)]
    return f"""data.val_files={tiny.write_rows(toy.root / "watched.jsonl", rows)}
        trainer.log_val_generations=2 rollout.val_kwargs.n=4 rollout.val_kwargs.do_sample=true
        rollout.val_kwargs.temperature=1"""


def test_a_column_stays_in_place_for_a_step_that_lacks_it(capsys):
    console = loggers.Console(enabled=True, first_step=0, steps=3, has_scores=True)
    gap = {"rollout_corr/logprob_diff_max": 1e-6}
    for step, metrics in enumerate([gap, {}, gap], start=1):
        console.show(step, metrics | {"timing_s/step": 2.0}, [])
    heading, *rows = capsys.readouterr().out.splitlines()
    assert [row.split()[2] for row in rows] == ["1.0e-06", "-", "1.0e-06"]
    assert {len(row) for row in rows} == {len(heading)}


def test_the_console(toy, watched, capsys):
    run = toy.train(watched, f"trainer.validation_data_dir={toy.root}/dumped")
    out = capsys.readouterr().out
    assert "\x1b" not in out and "\r" not in out and out.count("\n    -> ") == 4
    heading, *steps = re.findall(r"^(?: +score .*|step \d/2 +-?\d.*)$", out, re.MULTILINE)
    assert [len(line) for line in steps] == [len(heading)] * 2
    first, last = run.series("val-core/toy/reward/mean@4")
    assert re.search(rf"\ntoy: {first:.3f} \(.*step 0 -> {last:.3f} \(.*step 2\n", out)
    assert out.endswith(f"The model is in {run.folder}/hf\n")
    dumped = harness.read_jsonl(toy.root / "dumped/2.jsonl")
    scores = [sample["score"] for sample in dumped if sample["data_source"] == "toy"]
    assert sum(scores) / 16 == pytest.approx(last)


def test_tensorboard(toy, watched):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    changes = f"{watched} trainer.logger=tensorboard trainer.save_freq=2"
    folder = toy.train(changes).folder
    run = toy.train(changes, "trainer.total_training_steps=3", folder=folder)
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    logged = {event.step: event.value for event in events.Scalars("actor/grad_norm")}
    assert logged == pytest.approx(dict(enumerate(run.series("actor/grad_norm"), start=1)))
    text = events.Tensors("val/generations/text_summary")[0].tensor_proto.string_val[0].decode()
    assert text.count("output: ") == 2
    assert all(line.startswith("    ") for line in text.split("\n"))


def wandb_records(path):
    """An offline run is a LevelDB log: blocks of 32 KiB, with a 7-byte header on each piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    stored, offset, message = path.read_bytes(), 7, b""
    while offset + 7 <= len(stored):
        size, kind = struct.unpack_from("<4xHB", stored, offset)
        message += stored[offset + 7 : offset + 7 + size]
        offset += 7 + size
        left_in_block = -offset % 2**15
        if left_in_block < 7:  # too little for a header, so it is padding
            offset += left_in_block
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(message)
            message = b""


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    import wandb

    for name in ("CACHE", "CONFIG", "DATA", "ARTIFACT"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    return wandb


def test_wandb(toy, watched, wandb):
    run = toy.train(watched, "trainer.logger=wandb trainer.project_name=named")
    wandb.teardown()
    (file,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    assert {record.run.project for record in records if record.HasField("run")} == {"named"}
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]
    lines = []
    for record in records:
        items = record.history.item
        lines.append({item.key or ".".join(item.nested_key): item.value_json for item in items})
    for key in ("actor/grad_norm", "val-core/toy/reward/mean@4"):
        logged = {int(line["step"]): float(line[key]) for line in lines if key in line}
        assert logged == {line["step"]: line[key] for line in run.metrics if key in line} != {}
    table = json.loads(next(file.parent.glob("files/media/table/val/*")).read_text())
    assert table["columns"] == ["input", "output", "score"] and len(table["data"]) == 2


def fail(error):
    raise error


ENDINGS = {  # what happens in the first step, and the exit status that follows
    "an error": (lambda: fail(ZeroDivisionError()), 1),
    "a refusal": (lambda: fail(ConfigError("No.")), 2),
    "Ctrl-C": (lambda: signal.raise_signal(signal.SIGINT), 130),
    "SIGTERM": (lambda: signal.raise_signal(signal.SIGTERM), 143),
}


@pytest.mark.parametrize("ending", harness.cases(list(ENDINGS), quick=["an error"]))
def test_wandb_is_told_how_a_run_ended(toy, wandb, monkeypatch, ending):
    event, status = ENDINGS[ending]
    limits, step = [], train_ppo.Trainer.step

    def troubled_step(trainer, before):
        limits.append(wandb.run.settings.finish_timeout)
        event()
        return step(trainer, before)

    monkeypatch.setattr(train_ppo.Trainer, "step", troubled_step)
    folder = toy.folder()
    with pytest.raises((ZeroDivisionError, ConfigError, SystemExit)):
        toy.train("trainer.logger=wandb", folder=folder)
    wandb.teardown()
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    exits = [record.exit.exit_code for record in wandb_records(file) if record.HasField("exit")]
    assert exits == [status]
    assert limits == [60]


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_a_logger_that_fails_does_not_end_the_run(toy, monkeypatch, capsys, method):
    monkeypatch.setattr(loggers.TensorBoard, method, lambda *_: 1 / 0)
    assert len(toy.train("trainer.logger=tensorboard").metrics) == 2
    assert capsys.readouterr().err.count("the logger tensorboard failed") == 1


def test_a_logger_that_is_not_installed_is_refused(toy, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigError, match="pip install wandb"):
        toy.prepare("trainer.logger=[console,wandb]")


def test_a_run_that_cannot_learn_is_told_once(toy, capsys):
    run = toy.train("reward.custom_reward_function.name=constant trainer.total_training_steps=5")
    errors = capsys.readouterr().err
    assert errors.count("every group's rewards have been equal") == 1
    assert f"picoverl show {run.folder}\n" in errors


@pytest.mark.parametrize(
    ("key", "bad", "words"),
    [
        ("critic/score/equal_groups", 1, "equal"),
        ("response_length/clip_ratio", 0.6, "cut off"),
        ("rollout_corr/logprob_diff_mean", 0.02, "further apart"),
        ("actor/entropy", 0.05, "collapsed"),
    ],
)
def test_a_warning_needs_three_steps_in_a_row(toy, key, bad, words):
    health = Health(toy.command().config)
    good = {"critic/score/equal_groups": 0.9, "response_length/clip_ratio": 0.4}
    good |= {"rollout_corr/logprob_diff_mean": 1e-4, "actor/entropy": 1.0}
    metrics = {".": good, "x": good | {key: bad}}
    warnings = [health.warnings(metrics[step]) for step in ".xx.xxxx.xxx"]
    assert list(map(len, warnings)) == [0] * 6 + [1] + [0] * 5 and words in warnings[6][0]


def test_intervals_and_pass_at_k():
    assert validation.interval([1] * 8 + [0] * 2) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert validation.interval([0] * 10) == pytest.approx((0, 0.2775), abs=1e-4)
    for count, t in ((2, 12.706), (6, 2.571), (31, 2.042)):
        values = torch.arange(2.0, 2 + count)
        half_width = validation.interval(values.tolist())[1] - values.mean().item()
        assert half_width == pytest.approx(t * values.std().item() / math.sqrt(count), rel=2e-3)
    assert [validation.pass_at(k, 1, 4) for k in (1, 2, 4)] == [0.25, 0.5, 1]


def test_an_interval_counts_problems_and_not_their_rows():
    def found(repeats, n=1):
        records = [
            {"data_source": "aime", "problem": i, "score": i < 3, "outcome": "wrong", "parts": {}}
            for i, count in enumerate(repeats)
            for _ in range(count)
        ]
        metrics = validation.metrics(records, n)
        ends = [metrics[f"val-aux/aime/reward/ci95_{end}"] for end in ("low", "high")]
        return ends[0], metrics[f"val-core/aime/reward/mean@{n}"], ends[1]

    for n in (1, 4):
        assert found([32] * 10, n) == pytest.approx((0.1078, 0.3, 0.6032), abs=1e-4)
    low, mean, high = found([91] + [1] * 9)  # nearly one problem
    assert mean == 0.93 and low < 0.3 and mean < high


def test_a_repeated_problem_keeps_all_its_scores_for_the_report(toy, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.row("1+")] * 5)
    sampled = "rollout.val_kwargs.do_sample=true rollout.val_kwargs.temperature=1"
    run = toy.train(f"data.val_files={rows} trainer.val_only=true", sampled)
    scores = json.loads((run.folder / "samples/val-0.json").read_text())["scores"]["toy"]
    assert list(scores.values()) == run.series("val-core/toy/reward/mean@1")


def test_cut_off_and_unparsable_answers_are_counted_apart(toy, tmp_path, monkeypatch):
    def complete(*_):
        responses = []
        for text in ["#### 1", "#### 2", "one", "#### 2", "cut", "#### 3"]:
            ids = torch.tensor(tiny.tokenizer().encode(text, add_special_tokens=False))
            responses.append(rollout.Response(ids, torch.zeros(len(ids)), text == "cut"))
        return responses

    monkeypatch.setattr(rollout.BuiltinEngine, "complete", complete)
    rows = tiny.write_rows(tmp_path / "v.jsonl", [tiny.row(text, "1", "gsm8k") for text in "ab"])
    (line,) = toy.train(
        f"data.val_files={rows} trainer.val_only=true reward.custom_reward_function.path=null",
        "rollout.val_kwargs.n=3",
    ).metrics
    assert [line[f"val-aux/gsm8k/count/{name}"] for name in summaries.OUTCOMES] == [
        1,
        0,
        0,
        1,
        1,
        3,
    ]
    passes = [line[f"val-aux/gsm8k/pass@{k}"] for k in (1, 2, 3)]
    assert passes == pytest.approx([1 / 6, 1 / 3, 1 / 2])


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.images = set(), [], {}
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            image = dict(attributes)
            self.images[image["alt"]] = base64.b64decode(image["src"].partition(",")[2])

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def compared(toy, watched):
    runs = [toy.train(watched, toy.ppo, f"actor.optim.lr={lr}") for lr in (0.001, 0.02)]
    for file in runs[0].folder.glob("samples/*"):  # the tiny model has no < among its tokens
        content = json.loads(file.read_text())
        content["examples"][0]["output"] = "</div></td></table>" + NASTY
        harness.write_json(file, content)
    with (runs[1].folder / "metrics.jsonl").open("a") as file:
        last = runs[1].metrics[-1]
        file.write('{"step": 4, "actor/ent')  # as in a run that is still going
    report.report([run.folder for run in runs], toy.root / "report.html")
    return runs[0].metrics[-1], last, toy.root / "report.html"


def test_the_report(compared):
    first, second, path = compared
    page = Page(path.read_text())
    assert page.images.keys() == report.CHARTS.keys() - {"Cross-entropy"} | {
        f"reward/{name}/mean" for name in ("score", "odd", "short")
    }
    assert all(b"<svg" in svg and b"<script" not in svg for svg in page.images.values())
    assert not page.tags & {"script", "link", "a"} and any(NASTY in text for text in page.texts)
    assert "actor.optim.lr" in page.texts and "rollout.n" not in page.texts
    change = second["val-core/toy/reward/mean@4"] - first["val-core/toy/reward/mean@4"]
    assert change and any(text.startswith(f"{change:+.3f} (") for text in page.texts)


@pytest.mark.slow
def test_the_report_on_a_run_without_validation_or_steps(toy, tmp_path):
    folder, output = toy.train().folder, tmp_path / "report.html"
    report.report([folder], output)
    assert f"Responses of {folder.name}" in Page(output.read_text()).texts
    (folder / "metrics.jsonl").write_text("")
    report.report([folder], output)
    assert "No steps yet." in Page(output.read_text()).texts
    with pytest.raises(ConfigError, match="no metrics.jsonl"):
        report.report([tmp_path], output)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_report_in_a_browser(compared, tmp_path):
    options = f"""--headless --disable-gpu --no-sandbox --disable-background-networking
        --user-data-dir={tmp_path} --dump-dom"""
    shown = harness.execute(["chromium", *options.split(), compared[2].as_uri()]).stdout
    assert "<title>picoverl report</title>" in shown and "&lt;script&gt;" in shown
    assert "script" not in Page(shown).tags


def test_timings_cover_the_step_and_the_profiler_labels_them(toy, tmp_path):
    run = toy.train(toy.ppo, f"global_profiler.steps=[2] global_profiler.save_path={tmp_path}")
    line, (trace,) = run.metrics[1], tmp_path.iterdir()
    phases = {key[9:] for key in line if key.startswith("timing_s/")}
    events = json.loads(trace.read_text())["traceEvents"]
    spans = [(e["ts"], e["ts"] + e["dur"]) for e in events if e.get("name") in phases - {"step"}]
    products = [event["ts"] for event in events if event.get("name") == "aten::mm"]
    assert products and all(any(start <= x <= end for start, end in spans) for x in products)
    assert trace.name == "step2-rank0.json" and phases <= {event.get("name") for event in events}
    tokens = sum(len(s["prompt_ids"]) + len(s["response_ids"]) for s in run.rollouts(2))
    assert line["perf/throughput"] == pytest.approx(tokens / line["timing_s/step"])
    assert line["perf/mfu/actor"] > 0 and line["perf/max_memory_allocated_gb"] > 0


def test_the_count_of_operations_is_torchs():
    from torch.utils.flop_counter import FlopCounterMode

    model, ids = tiny.model(head_dim=8), torch.arange(40)
    counter = FlopCounter(model)
    counter.add(Pack([ids[:1]], [ids], torch.device("cpu")))
    with FlopCounterMode(display=False) as mode:
        model(ids[None]).logits.sum().backward()
    masked_out = 3 * counter.per_pair * 40 * 40 / 2  # the eager pass computes these too
    assert counter.total + masked_out == pytest.approx(mode.get_total_flops(), rel=0.02)
