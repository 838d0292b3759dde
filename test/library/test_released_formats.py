"""Files and ROS interfaces of the first release still load and give that release's outputs."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from la3d import BoxPrompt, Camera, Detector, InputError, Query
from la3d.data.curation.conversations import parse_conversation
from la3d.data.curation.entries import read_entries
from la3d.decoding.generation import Prefix, decode_sequences
from la3d.decoding.transformer import CachedTransformer
from la3d.io.images import read_image
from la3d.models.edge import checkpoint as edge_checkpoint
from la3d.models.edge.encoders.dinov2 import REGION_FEATURE_SHAPE
from la3d.models.edge.lifting.geometry_features import FEATURE_COUNT
from la3d.models.edge.lifting.network import DecoderInputs
from la3d.models.vlm import checkpoint as vlm_checkpoint
from la3d.models.vlm.model import VlmModel
from la3d.runtime.devices import CPU
from la3d.sequence.formats.compact import SLOTS, CompactFormat
from la3d.sequence.grammar import DecodingConstraints, Grammar
from la3d.training.edge.loss import EdgeLoss
from la3d.training.edge.patch_boxes import PatchBoxLoss
from la3d.training.recipe import read_recipe
from la3d.training.trainer import prepare_output_directory
from la3d.training.vlm.loss import VlmLoss
from la3d.training.vlm.tokenization import ConversationTokenizer
from la3d.utils.report import Report
from support.builders import RECIPES, read_json_lines

REPOSITORY = Path(__file__).parents[2]
FIXTURES = REPOSITORY / "test" / "fixtures" / "v1"
INTERFACES = ["msg/Query.msg", "msg/Result.msg", "action/Locate.action"]


def read_expected(name):
    return json.loads((FIXTURES / "expected" / f"{name}.json").read_text())


def assert_close(actual, expected):
    """Allow for the float32 rounding of another CPU."""
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-4)


def assert_state_equals_file(module, path):
    tensors = {name: tensor.float() for name, tensor in load_file(path).items()}
    torch.testing.assert_close(dict(module.state_dict()), tensors, rtol=0, atol=0)


def create_sine_tensor(phase, *shape):
    """Return test inputs that do not depend on a random number generator's version."""
    values = np.sin(np.arange(np.prod(shape)) + phase)
    return torch.tensor(values.reshape(shape), dtype=torch.float32)


def read_declarations(path):
    """Return the fields, constants and separators of a ROS interface, without comments."""
    lines = (" ".join(line.partition("#")[0].split()) for line in path.read_text().splitlines())
    return [line for line in lines if line]


@pytest.fixture
def vlm():
    # The dtype is fixed because Detector.load selects bfloat16 on some CPUs.
    return vlm_checkpoint.load_checkpoint(FIXTURES / "vlm", torch.float32)


@pytest.fixture
def edge():
    return edge_checkpoint.load_checkpoint(FIXTURES / "edge")


def test_vlm_checkpoint_loads_every_tensor(vlm, tmp_path):
    assert_state_equals_file(vlm.added, FIXTURES / "vlm" / "la3d.safetensors")
    # transformers renames tensors when loading, so compare them under their saved names.
    vlm_checkpoint.save_checkpoint(vlm, tmp_path)
    actual = load_file(tmp_path / "model.safetensors")
    expected = load_file(FIXTURES / "vlm" / "model.safetensors")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert (tmp_path / "la3d.json").read_text() == (FIXTURES / "vlm" / "la3d.json").read_text()
    assert Detector.load(str(FIXTURES / "vlm"), "cpu").model.format.layout == vlm.layout


def test_vlm_checkpoint_gives_the_released_detections(vlm):
    expected = read_expected("vlm")
    image = read_image(FIXTURES / "data" / "0.png")[::3, ::4].copy()  # one tile, without resizing
    box_prompt = BoxPrompt(tuple(expected["box"]), "crate")
    query = Query(clicks=[tuple(expected["click"])], boxes=[box_prompt])
    detections = Detector(VlmModel(vlm, CPU)).detect(image, Camera.from_fov(60, 32, 32), query)
    for detection, record in zip(detections, expected["detections"], strict=True):
        assert detection.label == record["label"]
        assert_close(detection.box_2d, record["box_2d"])
        assert_close(detection.box.corners(), record["corners"])
        assert_close(detection.covariance, record["covariance"])


def test_edge_checkpoint_loads_every_tensor(edge):
    assert edge.names == read_expected("edge")["names"]
    assert_state_equals_file(edge.modules, FIXTURES / "edge" / "model.safetensors")


@torch.inference_mode()
def test_edge_checkpoint_decodes_the_released_numbers(edge):
    expected = read_expected("edge")
    network = edge.network
    size_prior = network.expectations
    name_embeddings = size_prior.names[1:3]
    attributes = size_prior(name_embeddings)
    assert_close(attributes, expected["attributes"])

    inputs = DecoderInputs(
        regions=create_sine_tensor(expected["phase"], 1, 2, *REGION_FEATURE_SHAPE),
        names=size_prior.center_embeddings(name_embeddings)[None],
        attributes=attributes[None],
        geometry_features=create_sine_tensor(expected["phase"], 1, 2, FEATURE_COUNT),
        confidence_features=torch.ones(1, 2, 3),
    )
    prefix_embeddings, proposal_embeddings = network.embed_inputs(inputs)
    token_embeddings = network.build_token_embeddings()
    token_embeddings[:2] = proposal_embeddings[0]
    prefix = Prefix(prefix_embeddings[0], token_embeddings)
    proposals = np.array([[0.1, 0.2, 0.5, 0.6], [0.4, 0.1, 0.9, 0.3]])
    grammar = Grammar(DecodingConstraints(proposals=proposals), CompactFormat(edge.layout))
    transformer = CachedTransformer(deepcopy(network.decoder), 64)
    list(decode_sequences(transformer, network.compute_logits, [prefix], [grammar]))
    assert_close([decoded.numbers for decoded in grammar.objects], expected["numbers"])
    assert_close([decoded.variances for decoded in grammar.objects], expected["variances"])


@torch.inference_mode()
def test_edge_checkpoint_predicts_the_released_patch_boxes(edge):
    expected = read_expected("edge")
    patches = create_sine_tensor(0, 1, 3, 4, 384)
    boxes, iou_logits, _ = edge.patch_box_head(patches, torch.tensor([[0, 7]]))
    assert_close(boxes, expected["patch_boxes"])
    assert_close(iou_logits, expected["iou_logits"])


def test_stage_one_file_gives_the_released_entries():
    groups = read_entries(FIXTURES / "data" / "entries.jsonl", Report(strict=True))
    entries = [entry for group in groups for entry in group]
    for entry, record in zip(entries, read_expected("data")["entries"], strict=True):
        assert entry.image_path.samefile(FIXTURES / "data" / record["image"])
        assert entry.category == record["category"]
        assert entry.annotated_names == record["annotated"]
        assert_close(entry.camera.matrix, record["camera_matrix"])
        assert_close(entry.boxes_2d, record["boxes_2d"])
        assert_close(entry.boxes.corners(), record["corners"])


@pytest.mark.parametrize("name", ["conversations", "dialogues"])
def test_training_files_give_the_released_tokens(vlm, name):
    path = FIXTURES / "data" / f"{name}.jsonl"
    tokenizer = ConversationTokenizer(vlm.chat, vlm.format)
    for record, expected in zip(read_json_lines(path), read_expected("data")[name], strict=True):
        conversation = parse_conversation(record, path)
        example = tokenizer.create_example(conversation, "", 4096, np.random.default_rng(0))
        assert example.image.samefile(FIXTURES / "data" / expected["image"])
        assert np.flatnonzero(example.loss_mask).tolist() == expected["loss_indices"]
        # A value on a bin's edge, such as a roll of 0, may round to either bin.
        is_number = np.array(expected["tokens"]) >= vlm.first_added_token + SLOTS[0].tokens.start
        assert (np.abs(np.subtract(example.tokens, expected["tokens"])) <= is_number).all()


@pytest.mark.parametrize("name", ["smoke", "edge"])
def test_released_progress_directory_is_accepted_for_resuming(tmp_path, name):
    checkpoint_directory = tmp_path / "progress" / "checkpoint-100"
    checkpoint_directory.mkdir(parents=True)
    (checkpoint_directory / "complete").touch()
    shutil.copy(FIXTURES / "progress" / f"{name}.json", tmp_path / "progress" / "recipe.json")
    recipe_path = RECIPES / f"{name}.yaml"
    prepare_output_directory(read_recipe(recipe_path, [f"output={tmp_path}"]), [])
    assert checkpoint_directory.exists()
    with pytest.raises(InputError, match="other settings"):
        prepare_output_directory(read_recipe(recipe_path, [f"output={tmp_path}", "seed=1"]), [])


def test_trained_modules_keep_the_tensor_names_of_progress_checkpoints(vlm):
    edge = edge_checkpoint.load_checkpoint(FIXTURES / "edge", trainable=True)
    assert read_expected("progress_tensor_names") == {
        "vlm": sorted(name for name, _ in VlmLoss(vlm).named_parameters()),
        "edge": sorted(EdgeLoss(edge.network, edge.layout, False).state_dict()),
        "outliner": sorted(PatchBoxLoss(edge.patch_box_head, False).state_dict()),
    }


@pytest.mark.parametrize("path", INTERFACES)
def test_ros_interfaces_have_the_released_fields_and_constants(path):
    assert read_declarations(REPOSITORY / path) == read_expected("interfaces")[path]
