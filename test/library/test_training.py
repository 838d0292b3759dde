"""Training and fine-tuning of `edge`."""

import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from la3d import BoxPrompt, Detector, InputError, Query
from la3d.data import toys
from la3d.data.readers.registry import read_annotations
from la3d.data.synthetic import DEFAULT_ASSET_DIRECTORY
from la3d.decoding.transformer import CachedTransformer
from la3d.geometry.boxes_2d import get_box_centers
from la3d.io.images import read_depth
from la3d.models.edge.encoders import dinov2, siglip
from la3d.models.edge.lifting import geometry_features
from la3d.models.edge.lifting.network import (
    MAX_SEQUENCE_LENGTH,
    DecoderInputs,
    EdgeConfig,
    EdgeNetwork,
)
from la3d.models.edge.lifting.size_prior import ATTRIBUTE_COUNT
from la3d.runtime.devices import CPU
from la3d.sequence.formats.compact import SLOTS
from la3d.sequence.layout import Layout
from la3d.training.edge.feature_cache import LoadedImage
from la3d.training.edge.loss import EdgeLoss
from la3d.training.edge.train import train_edge
from la3d.training.edge.user_labels import mirror_image
from la3d.training.recipe import read_recipe
from support.builders import MOTORCYCLE_BOX, RECIPES, run_cli

RECIPE_PATH = RECIPES / "edge.yaml"


@pytest.fixture(scope="module")
def trained_recipe(tmp_path_factory):
    """The recipe of a small run that has completed."""
    if not DEFAULT_ASSET_DIRECTORY.is_dir():
        pytest.skip("needs Debian's sweethome3d-furniture and Mesa's EGL")
    directory = tmp_path_factory.mktemp("run")
    overrides = f"""output={directory}/model data.folder={directory}/scenes
        data.scenes=6 data.layouts=6 model.width=32 model.layers=1 outliner.steps=4
        optimizer.steps=8 optimizer.save_every=4 data.objects=8"""
    recipe = read_recipe(RECIPE_PATH, overrides.split())
    train_edge(recipe, CPU)
    return recipe


def test_trained_checkpoint_loads_and_predicts_a_finite_box(trained_recipe, demo_scene):
    query = Query(boxes=[BoxPrompt(MOTORCYCLE_BOX, "motorcycle")])
    detector = Detector.load(str(trained_recipe.output))
    [detection] = detector.detect(demo_scene.image, demo_scene.camera, query)
    assert np.isfinite(detection.box.corners()).all()


def test_resumed_run_gives_identical_weights(trained_recipe):
    weights_path = trained_recipe.output / "model.safetensors"
    expected_weights = weights_path.read_bytes()
    weights_path.unlink()
    shutil.rmtree(trained_recipe.output / "progress" / "checkpoint-8")
    train_edge(trained_recipe, CPU)
    assert weights_path.read_bytes() == expected_weights


def test_output_of_a_different_recipe_is_not_overwritten(trained_recipe):
    with pytest.raises(InputError, match="other settings"):
        train_edge(replace(trained_recipe, seed=1), CPU)


def test_fine_tuning_fits_user_labels(tmp_path, demo_scene, detector):
    """The label describes the motorcycle as a half-scale model."""
    query = Query(boxes=[BoxPrompt(MOTORCYCLE_BOX, "Moto 50")])
    camera = demo_scene.camera
    [before] = detector.detect(demo_scene.image, camera, query)
    cv2.imwrite(str(tmp_path / "image.png"), demo_scene.image[..., ::-1])
    intrinsics = (camera.fx, camera.fy, camera.cx, camera.cy)
    center = (0, 0, 1.2)
    dimensions = (0.4, 0.55, 1)
    values = [*intrinsics, *center, *dimensions, 0, *MOTORCYCLE_BOX]
    (tmp_path / "labels.csv").write_text(
        "image,category,fx,fy,cx,cy,x,y,z,width,height,length,yaw,x1,y1,x2,y2\n"
        f"image.png,Moto 50,{','.join(map(str, values))}\n"
    )
    overrides = f"""output={tmp_path}/model data.labels={tmp_path}/labels.csv data.folder={tmp_path}
        data.objects=8 optimizer.steps=60 optimizer.learning_rate=2e-4"""
    assert run_cli("train", RECIPES / "edge_finetune.yaml", *overrides.split()) == 0
    [after] = Detector.load(str(tmp_path / "model")).detect(demo_scene.image, camera, query)
    assert before.box.center[2] > 1.5
    assert after.box.center[2] == pytest.approx(center[2], rel=0.1)


def test_mirroring_keeps_labels_aligned_with_the_image(tmp_path):
    for annotation in read_annotations(toys.draw(tmp_path, 5, seed=0)).images:
        camera = replace(annotation.camera, cx=50)
        original = LoadedImage.from_annotation(replace(annotation, camera=camera))
        mirrored = mirror_image(original)
        assert (mirrored.image[:, 0] == original.image[:, -1]).all()
        for before, after in zip(annotation.labels, mirrored.annotation.labels, strict=True):
            x1, y1, x2, y2 = camera.project_box(before.box)
            projected_box = mirrored.annotation.camera.project_box(after.box)
            assert projected_box == pytest.approx([128 - x2, y1, 128 - x1, y2])
            expected_x1 = 128 - before.get_box_2d("trunc")[2]
            assert after.get_box_2d("trunc")[0] == pytest.approx(expected_x1)
            assert after.box.rotation[:, 0] == pytest.approx(before.box.rotation[:, 0] * (-1, 1, 1))
            assert np.linalg.det(after.box.rotation) == pytest.approx(1)


def test_rendered_depth_lies_in_the_labeled_boxes(trained_recipe):
    is_inside = []
    shard = next(trained_recipe.data.folder.glob("scenes*.json"))
    for annotation in read_annotations(shard).images:
        depth = read_depth(annotation.depth_path)
        for label in annotation.labels:
            pixel = get_box_centers(label.get_box_2d("visible"))
            [ray] = annotation.camera.unproject_pixels(pixel[None])
            point = ray * depth[int(pixel[1]), int(pixel[0])]
            offset = (point - label.box.center) @ label.box.rotation
            is_inside.append((np.abs(offset) <= label.box.extents / 2 + 0.1).all())
    assert len(is_inside) > 15
    assert np.mean(is_inside) > 0.6  # some box centers are holes, or are occluded


@pytest.mark.parametrize(
    "layout",
    [Layout(), Layout(parts="rotation_size_center"), Layout(serialization="clustered")],
    ids=["default", "parts", "clustered"],
)
@torch.no_grad()
def test_teacher_forced_states_equal_incremental_decoding(layout):
    torch.manual_seed(0)
    network = EdgeNetwork(EdgeConfig(width=32, layers=2), 1, trainable=True).eval()
    inputs = DecoderInputs(
        regions=torch.randn(1, 2, *dinov2.REGION_FEATURE_SHAPE),
        names=torch.randn(1, 2, siglip.EMBEDDING_WIDTH) / 30,
        geometry_features=torch.randn(1, 2, geometry_features.FEATURE_COUNT),
        attributes=torch.randn(1, 2, ATTRIBUTE_COUNT),
        confidence_features=torch.rand(1, 2, 3),
    )
    order = [1, 0]
    bin_indices = (17, 60)
    bin_centers = [[slot.values[index] for slot in SLOTS] for index in bin_indices]
    [teacher_forced] = EdgeLoss(network, layout, False).compute_hidden_states(
        inputs, torch.tensor([bin_centers]).float(), torch.tensor([order])
    )

    [prefix], [proposal_embeddings] = network.embed_inputs(inputs)
    embeddings = torch.cat([proposal_embeddings, network.build_token_embeddings()[2:]])
    object_tokens = [
        (proposal, *(slot.tokens[index] for slot in SLOTS))
        for proposal, index in zip(order, bin_indices, strict=True)
    ]
    # A position is an object's index, and a token's index within that object.
    first_2d, second_2d = ([(row, column) for column in range(5)] for row in (0, 1))
    first_3d, second_3d = ([(row, 1 + field) for field in layout.fields_3d] for row in (0, 1))
    if layout.serialization == "clustered":
        positions = first_2d + second_2d + first_3d + second_3d
    else:
        positions = first_2d + first_3d + second_2d + second_3d
    tokens = [object_tokens[row][column] for row, column in positions]
    with CachedTransformer(network.decoder, MAX_SEQUENCE_LENGTH).acquire_cache() as run_step:
        states = [run_step({0: prefix})[0]]
        states += [run_step({0: embeddings[[token]]})[0] for token in tokens[:-1]]
    expected = [teacher_forced[position] for position in positions]
    torch.testing.assert_close(states, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("override", "message"),
    [("optimizer.step=1", "step"), ("model.width=33", "multiple of 32"), ("seed", "key=value")],
)
def test_invalid_override_error_names_the_cause(override, message):
    with pytest.raises(InputError, match=message):
        read_recipe(RECIPE_PATH, [override])
