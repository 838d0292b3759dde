"""The encoders and the 2D grounding of `edge`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from transformers import Dinov2Config, SiglipConfig

from la3d.geometry.boxes_2d import get_box_centers, get_box_sizes
from la3d.geometry.iou import compute_iou_2d
from la3d.models.edge.encoders.detr import Proposals
from la3d.models.edge.encoders.dinov2 import Dino
from la3d.models.edge.encoders.preprocessing import get_patch_boxes
from la3d.models.edge.encoders.siglip import Siglip
from la3d.models.edge.grounding.colors import compute_color_fractions
from la3d.models.edge.grounding.matcher import pair_riders
from la3d.models.edge.grounding.nms import NMS_IOU_THRESHOLD, suppress_duplicates
from la3d.models.edge.grounding.patch_box_head import PatchBoxes
from la3d.models.edge.grounding.phrase_parser import COLORS
from la3d.runtime.devices import CPU
from support.builders import MOTORCYCLE_BOX, rngs

RGB_BY_COLOR = {
    "red": (190, 20, 25), "orange": (240, 130, 20), "yellow": (230, 210, 40),
    "green": (30, 130, 50), "blue": (30, 60, 180), "purple": (110, 40, 150),
    "pink": (245, 160, 185), "brown": (100, 60, 25), "black": (20, 20, 25),
    "grey": (120, 120, 125), "white": (240, 238, 235),
}  # fmt: skip


@pytest.mark.parametrize("color", COLORS)
def test_object_color_is_distinguished_from_background_color(color):
    background_rgb = RGB_BY_COLOR["green" if color == "blue" else "blue"]
    image = np.full((100, 100, 3), background_rgb, np.uint8)
    image[35:65, 38:62] = RGB_BY_COLOR[color]
    [fractions] = compute_color_fractions(image, np.array([[25.0, 25, 75, 75]]))
    assert COLORS[fractions.argmax()] == color


@given(rngs)
def test_nms_limits_iou_and_sorts_by_confidence(rng):
    corners = rng.uniform(0, 50, (30, 2))
    confidences = rng.random(30)
    boxes = np.hstack([corners, corners + rng.uniform(1, 60, (30, 2))])
    selected_indices = suppress_duplicates(boxes, confidences)
    assert selected_indices[0] == confidences.argmax()
    assert (np.diff(confidences[selected_indices]) < 0).all()
    selected_boxes = boxes[selected_indices]
    assert np.triu(compute_iou_2d(selected_boxes, selected_boxes), 1).max() <= NMS_IOU_THRESHOLD


@given(rngs)
def test_patch_boxes_contain_their_patch_center_and_lie_in_the_image(rng):
    cells = get_patch_boxes(np.zeros((60, 90)), (4, 6)).reshape(-1, 4)
    patch_boxes = PatchBoxes.from_predictions(rng.normal(2, 5, (24, 4)), rng.random(24) ** 8, cells)
    assert (patch_boxes.boxes[:, :2] < get_box_centers(cells)).all()
    assert (patch_boxes.boxes[:, 2:] > get_box_centers(cells)).all()
    boxes, _ = patch_boxes.merged_objects
    assert (get_box_sizes(boxes) > 0).all()
    assert (boxes >= 0).all()
    assert (boxes[:, 2] < 90.01).all()


def test_patch_box_head_detects_an_object_in_a_real_image(detector, demo_scene):
    boxes, _ = detector.model.encode_image(demo_scene.image).patch_boxes.merged_objects
    assert compute_iou_2d(boxes, np.array([MOTORCYCLE_BOX])).max() > 0.6


def test_only_a_person_above_a_bicycle_is_paired_with_it():
    rider = (40, 0, 70, 70)
    pedestrian = (110, 10, 140, 100)
    bicycle = (10, 40, 100, 100)
    probabilities = np.eye(2)[[0, 0, 1]]
    proposals = Proposals(
        np.array([rider, pedestrian, bicycle]), probabilities, ["person", "bicycle"]
    )
    boxes, confidences = pair_riders(proposals, "person", "bicycle")
    assert boxes.tolist() == [[10, 0, 100, 100]]
    assert confidences.tolist() == [1]


@pytest.mark.parametrize("image_shape", [(28, 70), (112, 112), (224, 42)])
@torch.inference_mode()
def test_encoders_match_transformers_at_any_image_shape(image_shape):
    torch.manual_seed(0)
    common_config = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision_config = common_config | {"intermediate_size": 8, "image_size": 70, "patch_size": 14}
    text_config = common_config | {"intermediate_size": 8, "vocab_size": 8}
    text_config |= {"bos_token_id": None, "eos_token_id": None}
    dino = Dino(Dinov2Config(**common_config, image_size=70), CPU, torch.float32)
    siglip_config = SiglipConfig(text_config=text_config, vision_config=vision_config)
    siglip = Siglip(siglip_config, CPU, torch.float32)
    pixels = torch.randn(2, 3, *image_shape)
    torch.testing.assert_close(dino(pixels), dino.hf_model(pixels).last_hidden_state)
    expected = siglip.hf_model.vision_model(pixels, interpolate_pos_encoding=True)
    patches = siglip.encode_pixels(pixels)
    torch.testing.assert_close(patches, expected.last_hidden_state)
    pooled = siglip.pool_patches(patches, torch.zeros(1, patches.shape[1]))
    torch.testing.assert_close(pooled[:, 0], expected.pooler_output)
