"""Runs with images, video and audio equal transformers' forward pass on each sample alone."""

import base64
import contextlib
import importlib.util
import io
import json
import subprocess
import sys
from unittest import mock

import av
import datasets
import harness
import numpy as np
import pytest
import replay
import tiny
import tiny_media
import torch
import transformers
from async_runs import COLOCATED, assert_replays_with_stale_tokens, resumed_from
from engines import NOT_REPLAYED, VLLM
from PIL import Image
from safetensors.torch import load_file

from picoverl.cli import report
from picoverl.cli.evaluate import evaluate
from picoverl.cli.export import export
from picoverl.errors import ConfigError
from picoverl.extensions.media import decoders, processing, store

pytestmark = pytest.mark.device
HAS_TORCHVISION = bool(importlib.util.find_spec("torchvision"))  # which Qwen's processors need
CASES = ["idefics3 image", "gemma3 image", "qwen2_audio audio"]
CASES += [
    *(f"{family} image" for family in ("qwen2_5_vl", "qwen3_vl", "qwen3_5") if HAS_TORCHVISION),
    *(f"{family} video" for family in ("qwen2_5_vl", "qwen3_vl") if HAS_TORCHVISION),
]


def job(toy, case="idefics3 image"):
    family, kind = case.split()
    folder = toy.root / "media"
    if not (folder / family).exists():
        tiny_media.save(folder / family, family)
    if not (folder / f"{kind}.jsonl").exists():
        tiny_media.write_rows(folder, kind)
    return f"""model.path={folder / family} data.train_files={folder}/{kind}.jsonl
        data.max_prompt_length=300 data.shuffle=false"""


@contextlib.contextmanager
def by_transformers(run):
    """Make the plain replay read each sample's media from the data file."""
    processor = transformers.AutoProcessor.from_pretrained(run.folder / "hf")

    def load(_, path):
        model = transformers.AutoModelForMultimodalLM.from_pretrained(
            path, attn_implementation="eager"
        )
        for name, parameter in model.named_parameters():
            is_frozen = run.config["actor"]["freeze_vision_tower"] and "vision_model" in name
            parameter.requires_grad_(not (is_frozen or "embed_positions" in name))
            parameter.grad = torch.zeros_like(parameter)  # some take no part
        return model.eval()

    def policy_of(model, sample, temperature):
        inputs = tiny_media.processor_inputs(processor, sample["origin"])
        assert inputs["input_ids"][0].tolist() == sample["prompt_ids"]
        logits = tiny_media.response_logits(model, inputs, sample["response_ids"])
        return torch.distributions.Categorical(logits=replay.sampled(sample, logits) / temperature)

    def keep_zeros(optimizer, zero_grad=torch.optim.AdamW.zero_grad):
        zero_grad(optimizer, set_to_none=False)

    with (
        mock.patch.multiple(replay, load=load, policy_of=policy_of),
        mock.patch.object(torch.optim.AdamW, "zero_grad", keep_zeros),
    ):
        yield


def assert_replays(run):
    with by_transformers(run):
        replay.assert_replays(run)
        model, (first, _, _, second, *_) = replay.load(None, run.folder / "hf"), run.rollouts(1)
        swapped = first | {"origin": second["origin"]}  # the same text, with other media
        right, wrong = (replay.policy_outputs(model, x, 1.0)[0] for x in (first, swapped))
    assert (right - wrong).abs().max() > 0.01
    towers = [x for name, x in run.gradients()[0].items() if "_tower" in name or ".vis" in name]
    assert run.config["actor"]["freeze_vision_tower"] or max(x.abs().max() for x in towers) > 0


@pytest.mark.parametrize("case", harness.cases(CASES, quick=CASES[:2]))
def test_replay(toy, case):
    assert_replays(toy.train(job(toy, case), "actor.use_kl_loss=true actor.kl_loss_coef=0.3"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "actor.ulysses_sequence_parallel_size=2"])
def test_on_two_ranks_of_which_one_may_have_no_media(toy, layout):
    small = f"actor.ppo_max_token_len_per_gpu=60 {layout}"
    for run in toy.launch(2, {case: f"{job(toy, case)} {small}" for case in CASES}).values():
        assert_replays(run)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_through_vllm(toy, case, ranks):
    if case.split()[0] in NOT_REPLAYED:
        pytest.skip("this replay needs float32")
    jobs = {"": f"{job(toy, case)} {VLLM} {toy.game}"}
    if case == "gemma3 image" and not HAS_TORCHVISION:  # the next test replays it
        with pytest.raises(AssertionError, match="vLLM needs the package torchvision"):
            toy.launch(ranks, jobs)
    else:
        assert_replays(toy.launch(ranks, jobs)[""])


@pytest.mark.slow
@pytest.mark.skipif(HAS_TORCHVISION, reason="the tests above have Qwen's families")
def test_qwens_families_with_torchvision(tmp_path):
    """Install it in a temporary folder, as its wheel breaks other users of a CPU-only torch."""
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", f"--target={tmp_path}"]
    subprocess.run([*pip, "torchvision==0.28.0"], check=True)
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "",
        __file__,
        "-k",
        "replay or two or vllm",
    ]
    subprocess.run(
        tests,
        check=True,
        cwd=harness.ROOT,
        env=harness.environment() | {"PYTHONPATH": str(tmp_path)},
    )


@pytest.mark.parametrize("case", [x for x in CASES if x.startswith(("gemma3", "qwen3_vl image"))])
@pytest.mark.slow
def test_conversations_that_are_carried_over(toy, case):
    run = toy.train(job(toy, case), toy.game, COLOCATED, "rollout.stop=[a,e,i,o,u,b,c,d,f,g,h,k,l]")
    with by_transformers(run):
        assert_replays_with_stale_tokens(run, is_carried=False)


def test_an_image_is_encoded_once_for_its_group_and_a_sampled_placeholder_is_a_token(
    toy, monkeypatch
):
    import rollout

    tower = transformers.models.idefics3.modeling_idefics3.Idefics3VisionTransformer
    calls, forward, sample = [], tower.forward, rollout.sample_tokens
    monkeypatch.setattr(tower, "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    changes = f"{job(toy)} trainer.total_training_steps=1 actor.ppo_max_token_len_per_gpu=999"
    placeholder = toy.prepare(changes).policy.config.image_token_id

    def with_placeholders(logits, sampling, uniform):
        tokens = torch.where(uniform < 0.3, placeholder, sample(logits, sampling, uniform)[0])
        return tokens, (logits / 0.8).log_softmax(-1).gather(1, tokens[:, None])[:, 0]

    monkeypatch.setattr(rollout, "sample_tokens", with_placeholders)
    run = toy.train(changes)
    assert len(calls) == 3 + 3 and placeholder in run.responses(1)[0]  # the engine, and the update
    assert_replays(run)


@pytest.mark.slow
def test_a_run_with_a_frozen_tower_resumes_exports_evaluates_and_reports(toy, tmp_path, capfd):
    changes = f"""{job(toy)} actor.freeze_vision_tower=true trainer.save_freq=1
        data.val_files={toy.root}/media/image.jsonl"""
    run = toy.train(changes)
    assert_replays(run)
    harness.assert_same_tensors(toy.train(changes, resumed_from(run, 1)).state(), run.state())
    export(run.folder / "global_step_2", tmp_path / "out")
    before, after, again = (
        load_file(folder / "model.safetensors")
        for folder in (toy.root / "media/idefics3", run.folder / "hf", tmp_path / "out")
    )
    harness.assert_same_tensors(after, again)
    assert all(torch.equal(after[k], x) == ("vision_model" in k) for k, x in before.items())
    capfd.readouterr()
    evaluate([str(run.folder)])
    key = "val-core/toy/reward/mean@1"
    assert json.loads(capfd.readouterr().out)[key] == run.series(key)[-1]
    assert len({sample["problem"] for sample in run.rollouts(1)}) == 4
    report.report([run.folder], tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count('src="data:image/png;base64,iVBOR') == 4


@pytest.mark.slow
def test_a_critic_and_lora_see_the_images(toy, tmp_path):
    changes = "algorithm.adv_estimator=gae model.lora_rank=2 trainer.save_freq=2"
    run = toy.train(job(toy), changes, "actor.use_kl_loss=true")
    for role in ("actor", "critic"):
        assert any(x.any() for name, x in run.gradients(role)[1].items() if "vision_model" in name)
    assert run.rollouts(1)[0]["values"][0] != run.rollouts(1)[3]["values"][0]
    assert (
        run.series("actor/kl_loss")[0] == 0
        and max(run.series("rollout_corr/logprob_diff_max")) < 1e-4
    )
    export(run.folder / "global_step_2", tmp_path / "out")
    exports = (load_file(x / "model.safetensors") for x in (tmp_path / "out", run.folder / "hf"))
    harness.assert_same_tensors(*exports)


def pixels_of(toy, source, changes=""):
    one = "data.train_batch_size=1 actor.ppo_mini_batch_size=1"
    (prompt,) = toy.prepare(job(toy), f"data.train_files={source} {one}", changes).prompts.take([0])
    return processing.model_arguments(store.number_in(prompt.ids))["pixel_values"]


def encoded(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def test_every_form_gives_the_same_pixels_and_a_changed_file_is_noticed(toy, tmp_path):
    image, path = tiny_media.image(0), tmp_path / "a.png"
    image.save(path)

    def in_lines(item):
        return tiny.write_rows(tmp_path / "rows.jsonl", [tiny.row("<image>?", images=[item])])

    def as_data_set(item):
        return datasets.Dataset.from_list([tiny.row("<image>?", images=[item])])

    expected = pixels_of(toy, in_lines(str(path)))
    for item in ("a.png", f"file://{path}", {"image": str(path)}, {"path": "a.png", "bytes": None}):
        assert torch.equal(pixels_of(toy, in_lines(item)), expected)
    for item in (image, {"bytes": encoded(image)}, encoded(image)):
        as_data_set(item).to_parquet(tmp_path / "rows.parquet")
        assert torch.equal(pixels_of(toy, tmp_path / "rows.parquet"), expected)
    with mock.patch.object(datasets, "load_dataset", lambda *_: {"train": as_data_set(image)}):
        assert torch.equal(pixels_of(toy, "someone/images"), expected)
    tiny_media.image(1).save(path)
    assert not torch.equal(pixels_of(toy, in_lines(str(path))), expected)
    whole = pixels_of(toy, in_lines("a.png"), "data.mm_processor_kwargs.do_image_splitting=false")
    assert whole.shape[1] == 1 < expected.shape[1]
    with pytest.raises(ConfigError, match="do_image_spliting: .*Did you mean do_image_splitting"):
        pixels_of(toy, in_lines("a.png"), "data.mm_processor_kwargs.do_image_spliting=false")


def test_the_fingerprint_follows_an_images_content_and_not_its_name(toy, tmp_path):
    def fingerprint(name):
        rows = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.row("<image>?", images=[name])] * 4)
        return toy.prepare(job(toy), f"data.train_files={rows}").prompts.fingerprint

    for number in (0, 1):
        tiny_media.image(number).save(tmp_path / f"{number}.png")
    link = tmp_path / "link.png"
    link.symlink_to("0.png")
    first = fingerprint("link.png")
    link.unlink()
    link.symlink_to("1.png")
    assert fingerprint("0.png") == first != fingerprint("link.png")


def test_images_arrive_as_a_viewer_shows_them():
    def shown(image, kind="PNG", **options):
        return np.asarray(decoders.image(io.BytesIO(encoded(image, kind, **options))))

    image, turned = tiny_media.image(0), Image.Exif()
    turned[0x0112] = 6  # to be turned clockwise
    assert (shown(image.rotate(90, expand=True), exif=turned) == np.asarray(image)).all()
    for mode, colour, kind, expected in [
        ("L", 7, "PNG", [7, 7, 7]),
        ("I;16", 257 * 7, "PNG", [7, 7, 7]),
        ("RGBA", (0, 0, 0, 0), "PNG", [255, 255, 255]),
        ("LA", (0, 128), "PNG", [127, 127, 127]),
        ("CMYK", (255, 0, 0, 0), "TIFF", [0, 255, 255]),
    ]:
        assert shown(Image.new(mode, (2, 2), colour), kind)[0, 0].tolist() == expected


def test_a_video_file_gives_two_frames_per_second_and_audio_is_resampled(tmp_path):
    with av.open(path := str(tmp_path / "a.mp4"), "w") as file:
        stream = file.add_stream("mpeg4", 10, width=32, height=16)
        for shade in range(0, 240, 8):
            frame = av.VideoFrame.from_image(Image.new("RGB", (32, 16), (shade,) * 3))
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    frames, rate = decoders.video({"files": [path]})
    assert rate == pytest.approx(2) and frames.shape == (6, 16, 32, 3)
    assert frames.mean((1, 2, 3)) == pytest.approx([0, 48, 96, 136, 184, 232], abs=5)
    assert len(decoders.video({"files": [path], "nframes": 4})[0]) == 4
    audio = decoders.audio(tiny_media.write_item(tmp_path, "audio", 0), 8000)
    assert audio[100:2400] == pytest.approx(0.305 * np.sin(np.arange(100, 2400) * 2 / 9), abs=0.01)


def picture_rows(toy, tmp_path, row, *changes):
    (tmp_path / "a.png").write_bytes(encoded(tiny_media.image(0)))
    (tmp_path / "bare").write_bytes(encoded(tiny_media.image(0)))
    data = tiny.write_rows(tmp_path / "rows.jsonl", [row] * 4)
    return toy.prepare(job(toy), f"data.train_files={data}", *changes).prompts.take([0])[0]


def with_part(**part):
    return tiny.row([{"role": "user", "content": [part, {"type": "text", "text": "what?"}]}])


def test_a_picture_reaches_the_model_wherever_the_row_has_it(toy, tmp_path):
    expected = picture_rows(toy, tmp_path, tiny.row("<image>what?", images=["a.png"])).ids
    assert expected.min() < 0
    url = "data:image/png;base64," + base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    for row in [
        tiny.row("what?", image="a.png"),
        tiny.row("what?", images=["a.png"]),
        tiny.row("what?", image="['a.png']"),
        tiny.row("what?", image="bare"),
        with_part(type="image") | {"image": {"path": "a.png"}},
        with_part(type="image", image="a.png"),
        with_part(type="image_url", image_url={"url": url, "detail": "low"}),
        tiny.row([{"role": "user", "content": "what?", "images": ["a.png"]}]),
    ]:
        ids = picture_rows(toy, tmp_path, row).ids
        assert ids.clamp(min=-1).tolist() == expected.clamp(min=-1).tolist(), row


def test_a_picture_that_would_not_be_seen_is_refused(toy, tmp_path):
    text_model = f"model.path={toy.model}"
    for row, changes, words in [
        (tiny.row("what?", figure="a.png"), "", "column figure .*data.image_key=figure"),
        (tiny.row("what?", more={"image": ["a.png"]}), "", "data.image_key=more.image"),
        (tiny.row("?", image_1="a.png", image_2="bare"), "data.image_key=image_1", "image_2"),
        (with_part(type="image"), "", "column images has none.*data.image_key"),
        (tiny.row("what?", image="a.png"), text_model, "column image .*data.image_key=null"),
        (with_part(type="image", image="a.png"), text_model, "a message holds media"),
    ]:
        with pytest.raises(ConfigError, match=f"row 1: .*{words}"):
            picture_rows(toy, tmp_path, row, changes)
    not_pictures = tiny.row("what?", image="python:3.11", answer="cat.png")
    assert picture_rows(toy, tmp_path, not_pictures).ids.min() >= 0
    unwanted = tiny.row("what?", figure="a.png")
    assert picture_rows(toy, tmp_path, unwanted, "data.image_key=null").ids.min() >= 0


@pytest.mark.parametrize(
    ("text", "images", "changes", "words"),
    [
        ("<image>", ["absent.png"], "", "there is no image at 'absent.png'"),
        ("<image>", ["cut.png"], "", r"image 1 \(.*cut.png\) cannot be used"),
        ("<image>", ["huge.png"], "", "9000 x 9000 pixels"),
        ("<image>", ["https://example.org/a.png"], "", "Download it"),
        ("<image><image>", ["a.png"], "", "2 <image>, and column images has 1"),
        ("<image>", None, "", "1 <image>, and column images has 0"),
        ("<image><image>", ["a.png"] * 2, "rollout.limit_images=1", "rollout.limit_images"),
        ("<image>" + "x" * 290, ["a.png"], "data.truncation=left", "never cut"),
    ],
)
def test_bad_input_is_refused_with_its_row(toy, tmp_path, text, images, changes, words):
    (tmp_path / "a.png").write_bytes(whole := encoded(tiny_media.image(0)))
    (tmp_path / "cut.png").write_bytes(whole[:200])
    if "9000" in words:
        Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    rows = [tiny.row("<image>", images=["a.png"])] * 4 + [tiny.row(text, images=images)]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(ConfigError, match=f"rows.jsonl, row 5: .*{words}"):
        toy.prepare(job(toy), f"data.train_files={data}", changes)


def test_a_text_model_refuses_media_unless_told_to_ignore_them(toy):
    changes = f"{job(toy)} model.path={toy.model}"
    with pytest.raises(ConfigError, match="image.jsonl, row 1: .*data.image_key=null"):
        toy.prepare(changes)
    assert toy.prepare(changes, "data.image_key=null").policy.media is None
