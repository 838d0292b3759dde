"""VLM training: packing, the loss, LoRA, resuming, ZeRO-3 and recipes."""

import json
import os
import signal
import subprocess
import sys
import time
from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from la3d import Detector, InputError, Query
from la3d.data import toys
from la3d.data.curation import stages
from la3d.models.vlm import checkpoint
from la3d.sequence.layout import Layout
from la3d.training.recipe import MixtureEntry, read_recipe
from la3d.training.vlm import fused_loss
from la3d.training.vlm.loss import VlmLoss
from la3d.training.vlm.mixture import Mixture
from la3d.training.vlm.model_setup import add_adapters
from la3d.training.vlm.packing import Collator, Packer
from la3d.training.vlm.tokenization import ConversationTokenizer
from la3d.utils.report import Report
from support.builders import RECIPES, measure_smoke_error, read_json_lines, run_cli
from support.tiny_models import ARCHITECTURES, create_tiny_vlm

SMOKE_RECIPE = RECIPES / "smoke.yaml"
CHAT_RECORD = {"version": 1, "turns": [{"kind": "chat", "text": "Two and two?", "answer": "Four."}]}


@pytest.fixture(scope="module")
def conversations_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("toys")
    stages.curate_labels(toys.draw(directory, 12, seed=1), directory / "entries.jsonl")
    stages.package_conversations(
        directory / "entries.jsonl", directory / "3d.jsonl", lambda names: np.eye(len(names))
    )
    return directory / "3d.jsonl"


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def create_packer_and_collator(vlm, path, max_tokens=1500):
    packer = Packer(
        mixture=Mixture([MixtureEntry(file=path)], fraction=1, seed=0),
        tokenizer=ConversationTokenizer(vlm.chat, vlm.format),
        max_tokens=max_tokens,
        seed=0,
        report=Report(),
    )
    return packer, Collator(vlm.chat, vlm.hf_model.config.image_token_id)


def compute_loss_and_gradients(vlm, batches):
    vlm.zero_grad()
    loss = 0
    for batch in batches:
        inputs = {key: value for key, value in batch.items() if key != "error_counts"}
        loss = loss + VlmLoss(vlm)(**inputs)["loss"]
    loss.backward()
    parameters = vlm.named_parameters()
    return loss, {name: value.grad.clone() for name, value in parameters if value.grad is not None}


def create_train_command(output_directory, *overrides):
    small_data = ["data.toys=10", "data.pack_tokens=512", "data.step_tokens=1024"]
    return ["train", str(SMOKE_RECIPE), f"output={output_directory}", *small_data, *overrides]


def read_weights(directory):
    return load_file(directory / "model.safetensors") | load_file(directory / "la3d.safetensors")


@pytest.mark.parametrize("format_name", ["compact", "paper"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packing_preserves_loss_and_gradients(conversations_path, architecture, format_name):
    vlm = create_tiny_vlm(architecture, Layout(format=format_name)).train()
    records = [*read_json_lines(conversations_path)[:4], CHAT_RECORD]
    path = write_json_lines(conversations_path.with_name("mixed.jsonl"), records)
    packer, collate = create_packer_and_collator(vlm, path)
    pack = list(islice(packer.iterate_examples(), 5))
    expected = compute_loss_and_gradients(vlm, [collate([example]) for example in pack])
    vlm.hf_model.gradient_checkpointing_enable()
    actual = compute_loss_and_gradients(vlm, [collate(pack)])
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_fused_cross_entropy_equals_torch_cross_entropy(monkeypatch, is_frozen):
    monkeypatch.setattr(fused_loss, "MAX_CHUNK_LOGITS", 7 * 50)
    torch.manual_seed(0)
    hidden = torch.randn(20, 8, requires_grad=True)
    head = [torch.randn(40, 8, requires_grad=not is_frozen), torch.randn(10, 8, requires_grad=True)]
    targets = torch.randint(50, (20,))
    weights = torch.rand(20)
    logits = hidden @ torch.cat(head).T
    expected = functional.cross_entropy(logits, targets, reduction="none") @ weights
    actual = fused_loss.compute_linear_cross_entropy(hidden, head, targets, weights)
    torch.testing.assert_close(actual, expected)
    leaves = [tensor for tensor in (hidden, *head) if tensor.requires_grad]
    torch.testing.assert_close(
        torch.autograd.grad(3 * actual, leaves), torch.autograd.grad(3 * expected, leaves)
    )


def test_packs_are_full_and_loss_weights_sum_to_the_sample_count(conversations_path):
    vlm = create_tiny_vlm("paper", Layout())
    packer, collate = create_packer_and_collator(vlm, conversations_path, max_tokens=700)
    for pack, next_pack in pairwise(islice(packer, 12)):
        batch = collate(pack)
        assert len(batch["tokens"]) <= 700 < len(batch["tokens"]) + len(next_pack[0].tokens)
        assert float(batch["loss_weights"].sum()) == pytest.approx(len(pack))
        assert (batch["tokens"][batch["loss_weights"] > 0] >= vlm.first_added_token).all()


def test_image_token_count_mismatch_raises(conversations_path):
    vlm = create_tiny_vlm("paper", Layout())
    packer, collate = create_packer_and_collator(vlm, conversations_path)
    pack = next(iter(packer))
    vlm.chat.processor.image_seq_length += 1
    with pytest.raises(RuntimeError, match="image tokens"):
        collate(pack)


def test_mixture_applies_epochs_and_shards_across_ranks(conversations_path):
    chat_path = write_json_lines(conversations_path.with_name("chats.jsonl"), [CHAT_RECORD] * 4)
    entries = [MixtureEntry(file=conversations_path), MixtureEntry(file=chat_path, epochs=2.5)]
    mixture = Mixture(entries, fraction=1, seed=0)
    samples = [
        (path, line_number)
        for rank in (0, 1)
        for path, line_number, _ in islice(
            mixture.iterate_lines(rank, 2), (len(mixture) + 1 - rank) // 2
        )
    ]
    line_numbers = sorted(number for path, number in samples if path != chat_path)
    assert line_numbers == list(range(1, len(read_json_lines(conversations_path)) + 1))
    assert sorted(samples.count((chat_path, number)) for number in range(1, 5)) == [2, 2, 3, 3]


def test_merging_lora_adapters_preserves_the_trained_loss(conversations_path, tmp_path):
    vlm = create_tiny_vlm("paper", Layout())
    adapters = add_adapters(vlm, 4)
    packer, collate = create_packer_and_collator(vlm, conversations_path)
    batches = [collate(next(iter(packer)))]
    initial_loss, gradients = compute_loss_and_gradients(vlm, batches)
    assert all(any(part in name for part in ("lora", "projector", "added")) for name in gradients)
    assert any("projector" in name for name in gradients)
    torch.optim.Adam([value for value in vlm.parameters() if value.requires_grad], 0.01).step()
    trained_loss, _ = compute_loss_and_gradients(vlm, batches)
    assert trained_loss < initial_loss
    adapters.merge_and_unload()
    checkpoint.save_checkpoint(vlm, tmp_path)
    merged_vlm = checkpoint.load_checkpoint(tmp_path, torch.float32)
    merged_loss, _ = compute_loss_and_gradients(merged_vlm, batches)
    torch.testing.assert_close(merged_loss, trained_loss)


def test_smoke_recipe_converges(smoke_model, tmp_path):
    assert measure_smoke_error(Detector.load(str(smoke_model)), tmp_path) < 0.15


def test_killed_run_resumes_to_identical_weights(tmp_path):
    overrides = ["optimizer.steps=40", "optimizer.save_every=5", "data.workers=1"]
    command = create_train_command(tmp_path / "killed", *overrides)
    process = subprocess.Popen([sys.executable, "-m", "la3d", *command], start_new_session=True)
    while not list(tmp_path.glob("killed/progress/checkpoint-1*")):
        assert process.poll() is None
        time.sleep(0.002)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert [path.name for path in (tmp_path / "killed").iterdir()] == ["progress"]
    assert run_cli(*command) == 0
    assert run_cli(*create_train_command(tmp_path / "uninterrupted", *overrides)) == 0
    torch.testing.assert_close(
        read_weights(tmp_path / "killed"), read_weights(tmp_path / "uninterrupted"), rtol=0, atol=0
    )


@pytest.mark.parametrize("lora_rank", [0, 4], ids=["full", "lora"])
def test_two_zero3_ranks_match_a_single_process(tmp_path, conversations_path, lora_rank):
    """With one conversation, a step of two ranks equals a step of two packs on one rank."""
    pytest.importorskip("deepspeed")
    records = read_json_lines(conversations_path)[:1]
    path = write_json_lines(conversations_path.with_name("one.jsonl"), records)
    options = [
        "data.toys=0",
        f"data.mixture=[{{file: {path}}}]",
        f"model.lora_rank={lora_rank}",
        "optimizer.steps=4",
        "optimizer.save_every=2",
        "optimizer.weight_decay=0",
        "gradient_checkpointing=true",
        "--device=cpu",
    ]
    launcher = (
        "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --local-addr 127.0.0.1 "
        "--rdzv-endpoint 127.0.0.1:0 -m la3d"
    )
    command = create_train_command(tmp_path / "sharded", "zero3=true", *options)
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [sys.executable, *launcher.split(), *command], check=True, env=environment, timeout=400
    )
    assert len(list(tmp_path.glob("sharded/progress/checkpoint-4/*/*zero_pp_rank_*optim*"))) == 2

    assert run_cli(*create_train_command(tmp_path / "single", *options)) == 0
    actual = read_weights(tmp_path / "sharded")
    is_close = [
        torch.isclose(actual[name].float(), expected.float(), atol=3e-3, rtol=0.02).flatten()
        for name, expected in read_weights(tmp_path / "single").items()
    ]
    assert torch.cat(is_close).float().mean() > 0.95
    assert actual["outputs"].abs().max() > 5e-3
    detector = Detector.load(str(tmp_path / "sharded"))
    image = np.zeros((96, 128, 3), np.uint8)
    assert len(detector.detect(image, toys.CAMERA, Query(clicks=[(60, 50)]))) == 1


def test_two_stage_training_reports_invalid_records(tmp_path, conversations_path, capsys):
    record_3d = read_json_lines(conversations_path)[0]
    record = {key: record_3d[key] for key in ("version", "image", "width", "height")}
    record["turns"] = [{"kind": "2d", "text": "crate", "boxes_2d": [[1, 2, 30, 40]]}] * 2
    invalid_records = [
        record | {"image": "missing.png"},
        record | {"image": "entries.jsonl"},
        {"version": 1},
    ]
    records = [record, CHAT_RECORD, *invalid_records, *[record] * 20]
    path = write_json_lines(conversations_path.with_name("2d.jsonl"), records)
    overrides = ["data.toys=0", "optimizer.steps=0", "sequence.format=paper"]
    command = create_train_command(tmp_path / "2d", *overrides, f"data.mixture=[{{file: {path}}}]")
    assert run_cli(*command) == 0
    captured = capsys.readouterr()
    assert all(f"2d.jsonl:{line_number}: " in captured.err for line_number in (3, 4, 5))
    assert "malformed records" in captured.out and "missing or unreadable" in captured.out

    overrides += [
        f"model.start={tmp_path}/2d",
        "model.compose=null",
        "model.lora_rank=2",
        f"data.mixture=[{{file: {conversations_path}}}]",
        "sequence.serialization=clustered",
    ]
    assert run_cli(*create_train_command(tmp_path / "3d", *overrides)) == 0
    assert Detector.load(str(tmp_path / "3d")).model.format.layout.serialization == "clustered"


def test_diverged_run_is_not_saved(tmp_path, capsys):
    command = create_train_command(tmp_path, "optimizer.steps=6", "optimizer.learning_rate=1e30")
    assert run_cli(*command) == 1
    assert "no longer finite" in capsys.readouterr().err
    assert not (tmp_path / "la3d.json").exists()


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_recipes_are_valid(path):
    overrides = ["data.labels=labels.csv"] if "???" in path.read_text() else []
    assert read_recipe(path, overrides).output.parts[0] == "runs"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sequence.order=far_to_near", "near_to_far, left_to_right, random"),
        ("model.start=x", "exactly one of"),
        ("data.toys=0", "nothing to train on"),
        ("kind=", "edge or vlm"),
        ("optimizer.warmup=1", "warmup must be below 1, not 1"),
        ("data.workers=-1", "workers cannot be negative, but is -1"),
    ],
)
def test_invalid_setting_is_named_in_the_error(override, message):
    with pytest.raises(InputError, match=message):
        read_recipe(SMOKE_RECIPE, [override])
