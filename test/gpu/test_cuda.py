"""Tests that need a CUDA GPU, but neither a network nor ROS: pytest test/gpu"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from itertools import pairwise

import numpy as np
import pytest
import torch

from la3d import BoxPrompt, Detector, Query
from la3d.bench.baseline import BaselineDecoder
from la3d.bench.inputs import create_random_prompts, decode_tokens
from la3d.bench.random_models import create_random_edge_model
from la3d.data import toys
from la3d.decoding.quantization import Int4Projection
from la3d.models.edge.encoders import dinov2, siglip
from la3d.models.edge.grounding.patch_box_head import PatchBoxHead
from la3d.models.edge.lifting import geometry_features
from la3d.models.edge.lifting.network import EdgeConfig, EdgeNetwork
from la3d.models.edge.lifting.size_prior import ATTRIBUTE_COUNT
from la3d.models.vlm.model import VlmModel
from la3d.runtime.cuda_graphs import MAX_GRAPHS, CudaGraphRunner, disable_cuda_graphs
from la3d.runtime.devices import CPU, has_fp8, has_int4
from la3d.sequence.layout import Layout
from la3d.training.edge.loss import EdgeLoss
from la3d.training.edge.patch_boxes import PatchBoxLoss
from support.builders import RECIPES, VGA, measure_smoke_error, run_cli
from support.tiny_models import ARCHITECTURES, create_tiny_vlm

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

CUDA = torch.device("cuda")
IMAGES = np.random.default_rng(0).integers(0, 256, (4, 480, 640, 3), np.uint8)
CLICKS = [(300, 200)]
BOX_PROMPTS = [BoxPrompt((10, 20, 200, 300), "cup")] * 3
SHORT_RUN_OVERRIDES = ("data.toys=10", "optimizer.steps=4", "gradient_checkpointing=true")


@pytest.fixture(scope="module")
def edge_model():
    return create_random_edge_model(CUDA)


def detect_corners(detector, image, query):
    return np.array([detection.box.corners() for detection in detector.detect(image, VGA, query)])


@torch.inference_mode()
def compute_hidden_states(model):
    """Run two sequences through steps of several lengths, one of them longer than a chunk."""
    embeddings = torch.randn(300, 32, generator=torch.manual_seed(0))
    embeddings = embeddings.to(model.language_model.norm.weight)
    hidden_states = []
    with model.transformer.acquire_cache(model.encode_image(IMAGES[0])) as forward:
        for start, stop in pairwise([0, 5, 6, 7, 10, 290, 291]):
            inputs = {0: embeddings[start:stop], 1: embeddings[: start % 3 + 1]}
            hidden_states.append(forward(inputs)[0])
    return torch.stack(hidden_states).cpu().float()


def test_graph_replays_use_new_inputs_and_return_independent_outputs():
    multiply = CudaGraphRunner(lambda values, factor: values * factor)
    inputs = [torch.randn(size, device=CUDA) for size in [*range(1, MAX_GRAPHS + 3), 1, 5, 5]]
    outputs = [multiply(values, factor=2) for values in inputs]
    torch.testing.assert_close(outputs, [2 * values for values in inputs])
    torch.testing.assert_close(multiply(inputs[0], factor=3), 3 * inputs[0])


@pytest.mark.parametrize("format_name", ["compact", "paper"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_vlm_hidden_states_match_the_cpu(architecture, format_name):
    vlm = create_tiny_vlm(architecture, Layout(format=format_name))
    expected = compute_hidden_states(VlmModel(deepcopy(vlm), CPU))
    model = VlmModel(deepcopy(vlm), CUDA)
    # The tolerance allows for the GPU's different rounding when it resizes the uint8 image.
    torch.testing.assert_close(compute_hidden_states(model), expected, atol=0.05, rtol=0.02)
    query = Query(clicks=CLICKS, boxes=BOX_PROMPTS)
    assert np.isfinite(detect_corners(Detector(model), IMAGES[0], query)).all()


def test_fp8_hidden_states_are_close_to_bfloat16():
    if not has_fp8(CUDA):
        pytest.skip("needs a GPU with FP8")
    torch.compiler.reset()
    vlm = create_tiny_vlm("paper", Layout())
    vlm.hf_model.bfloat16()
    expected = compute_hidden_states(VlmModel(deepcopy(vlm), CUDA, "full"))
    actual = compute_hidden_states(VlmModel(deepcopy(vlm), CUDA, "fp8"))
    assert 0 < (actual - expected).norm() / expected.norm() < 0.15


@pytest.mark.parametrize("row_count", [1, 40])
@torch.no_grad()
def test_int4_projection_has_bounded_relative_error(row_count):
    if not has_int4(CUDA):
        pytest.skip("needs an Ampere or later GPU")
    linear = torch.nn.Linear(576, 96, device=CUDA, dtype=torch.bfloat16)
    inputs = torch.randn(row_count, 576).to(linear.weight)
    assert (Int4Projection(linear)(inputs) - linear(inputs)).norm() < 0.1 * linear(inputs).norm()


def test_no_graph_is_captured_after_warm_up(monkeypatch):
    detector = Detector(create_random_edge_model(CUDA))
    detector.warm_up()
    monkeypatch.delattr(CudaGraphRunner, "_capture_graph")
    query = Query(phrases=["chair", "sextant"], clicks=CLICKS, boxes=BOX_PROMPTS * 9)
    assert len(detect_corners(detector, IMAGES[0], query)) >= 31


def test_nan_in_the_kv_cache_does_not_affect_the_next_batch(edge_model):
    [prompt] = create_random_prompts(edge_model, 2, np.random.default_rng(0))
    expected = decode_tokens(edge_model, [prompt])
    with edge_model.transformer.acquire_cache(None) as forward:
        forward({0: prompt.prefix.embeddings.repeat(30, 1) * torch.nan})
    assert decode_tokens(edge_model, [prompt]) == expected


def test_edge_decodes_the_same_tokens_as_hf_generate(edge_model):
    prompts = create_random_prompts(edge_model, 11, np.random.default_rng(1))
    baseline = BaselineDecoder(edge_model)
    assert decode_tokens(edge_model, prompts) == [
        baseline.generate_tokens(prompt) for prompt in prompts
    ]


@torch.inference_mode()
def test_encoder_graph_replays_match_eager_execution(edge_model):
    encoders = edge_model._encoders
    boxes = np.array([[10.0, 20, 200, 300], [300, 100, 400, 200], [0, 0, 640, 480]])

    def compute_features(image):
        patches = encoders.siglip.encode_patches(image)
        patch_weights = np.random.default_rng(0).random((len(boxes), len(patches.flatten(0, -2))))
        return (
            torch.from_numpy(encoders.detr(image).probabilities),
            encoders.dino.encode_regions(image, boxes),
            encoders.siglip.encode_crops(image, boxes),
            encoders.siglip.pool_patches(patches, patch_weights),
        )

    for image in IMAGES[:2]:
        with disable_cuda_graphs():
            expected = compute_features(image)
        torch.testing.assert_close(compute_features(image), expected, atol=0.1, rtol=0.05)


def test_concurrent_edge_queries_match_sequential_ones(edge_model):
    detector = Detector(edge_model)
    query = Query(phrases=["chair", "sextant"], clicks=CLICKS, boxes=BOX_PROMPTS)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda image: detect_corners(detector, image, query), IMAGES))
    for image, corners in zip(IMAGES, results, strict=True):
        assert len(corners) >= 7
        assert corners == pytest.approx(detect_corners(detector, image, query))


def assert_loss_matches_the_cpu(module, batch):
    expected = module.eval()(**batch)["loss"].item()
    loss = module.to(CUDA)(**{key: value.to(CUDA) for key, value in batch.items()})["loss"]
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=0.03)
    gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_edge_decoder_loss_matches_the_cpu():
    torch.manual_seed(0)
    shapes = {
        "regions": dinov2.REGION_FEATURE_SHAPE,
        "names": [siglip.EMBEDDING_WIDTH],
        "attributes": [ATTRIBUTE_COUNT],
        "geometry_features": [geometry_features.FEATURE_COUNT],
        "confidence_features": [3],
        "numbers": [13],
    }
    batch = {key: torch.rand(2, 3, *shape) / 3 for key, shape in shapes.items()}
    batch["order"] = torch.tensor([[2, 0, 1]] * 2)
    batch["loss_mask"] = torch.ones(2, 3)
    assert_loss_matches_the_cpu(
        EdgeLoss(EdgeNetwork(EdgeConfig(), 1, trainable=True), Layout(), True), batch
    )


def test_patch_box_loss_matches_the_cpu():
    torch.manual_seed(0)
    batch = {
        "patches": torch.randn(2, 9, 12, 384),
        "patch_indices": torch.randint(108, (2, 5)),
        "targets": torch.tensor([2.0, 1, 9, 7]).repeat(2, 5, 1),
    }
    assert_loss_matches_the_cpu(PatchBoxLoss(PatchBoxHead(), True), batch)


def test_smoke_recipe_converges(smoke_model, tmp_path):
    assert measure_smoke_error(Detector.load(str(smoke_model), "cuda"), tmp_path) < 0.15


@pytest.mark.parametrize("override", ["model.lora_rank=4", "zero3=true"])
def test_lora_and_zero3_train_save_and_load(tmp_path, override):
    recipe_path = RECIPES / "smoke.yaml"
    command = ["train", recipe_path, f"output={tmp_path}", *SHORT_RUN_OVERRIDES, override]
    if "zero3" in override:
        pytest.importorskip("deepspeed")
        launcher = (
            "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 "
            "--local-addr 127.0.0.1 -m la3d"
        )
        environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(
            [sys.executable, *launcher.split(), *command], check=True, timeout=200, env=environment
        )
    else:
        assert run_cli(*command) == 0
    detector = Detector.load(str(tmp_path), "cuda")
    image = np.zeros((96, 128, 3), np.uint8)
    assert len(detector.detect(image, toys.CAMERA, Query(clicks=[(60, 50)]))) == 1
