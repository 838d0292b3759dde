"""VLM inference, with the paper's model and with unmodified `transformers` models."""

import json
from argparse import Namespace
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from transformers import AutoProcessor, SiglipVisionModel

from la3d import BoxPrompt, Camera, Detector, InputError, Query
from la3d.bench.inputs import decode_tokens
from la3d.core.frame import Frame
from la3d.decoding.quantization import select_precision
from la3d.decoding.transformer import CachedTransformer
from la3d.geometry.box_fitting import fit_translation_to_box_2d
from la3d.geometry.boxes_3d import Box3D
from la3d.models.edge.encoders.pretrained import SIGLIP
from la3d.models.loading import resolve_model_directory
from la3d.models.vlm import checkpoint
from la3d.models.vlm.chat_template import ChatTemplate
from la3d.models.vlm.model import VlmModel
from la3d.models.vlm.paper_model import Composition, compose_model
from la3d.runtime.devices import CPU, has_packed_float16
from la3d.sequence.formats import qwen
from la3d.sequence.formats.compact import get_image_scale
from la3d.sequence.grammar import DecodingConstraints, Grammar
from la3d.sequence.layout import Layout
from support.builders import (
    MOTORCYCLE_BOX,
    SMOLVLM,
    VGA,
    create_box,
    encode_bytes,
    feed_tokens,
    rngs,
)
from support.tiny_models import ARCHITECTURES, LANGUAGE_CONFIG, VISION_CONFIG, create_tiny_vlm

IMAGE = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
QUERY = Query(phrases=["chair"], clicks=[(300, 200)], boxes=[BoxPrompt((10, 20, 200, 300), "cup")])
STREET_CAMERA = Camera(fx=1266.417, fy=1266.417, cx=816.267, cy=491.507, width=1600, height=900)
# `bbox_3d` outputs of Qwen3-VL, from its cookbook.
COOKBOOK_CARS = [
    "2.88 0.56 6.28 4.45 1.7 1.84 0.75 0.49 0.75",
    "2.83 0.58 14.78 4.43 1.56 1.77 0.82 0.49 0.82",
]
COOKBOOK_FURNITURE = [
    "0.27 0.13 2.21 0.69 0.76 1.8 0.87 0.09 0.94",
    "0.18 0.26 1.71 0.57 0.78 0.52 0.13 -0.09 -0.06",
    "-0.83 -0.18 2.87 0.76 0.76 1.86 0.28 0.33 0.23",
]


def parse_cookbook_box(text):
    return qwen.parse_bbox_3d(np.array(text.split(), float))


def run_query(vlm):
    detections = Detector(VlmModel(vlm, CPU)).detect(IMAGE, VGA, QUERY)
    return [detection.to_json() for detection in detections]


@pytest.fixture(scope="module")
def smolvlm():
    directory = resolve_model_directory(SMOLVLM)
    return checkpoint.load_checkpoint(directory, torch.float32, do_image_splitting=False)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.inference_mode()
def test_steps_after_a_prefix_cache_equal_the_hf_forward_pass(architecture):
    vlm = create_tiny_vlm(architecture, Layout())
    model = VlmModel(deepcopy(vlm), CPU)
    assert isinstance(model.transformer, CachedTransformer) == (architecture != "llava_gemma")
    tokens = list(vlm.chat.encode("Where is the chair?"))
    prefix, inputs = vlm.chat.preprocess_images([IMAGE])
    for key, token_types in prefix.token_types.items():
        inputs[key] = torch.cat([token_types, token_types.new_zeros(len(tokens))])[None]
    output = vlm.hf_model.model(input_ids=torch.tensor([prefix.tokens + tokens]), **inputs)
    expected = output.last_hidden_state[0, -2:]

    prefix_cache = model.encode_image(IMAGE)
    embeddings = vlm.hf_model.get_input_embeddings()(torch.tensor(tokens))
    chunks = (embeddings[:-1], embeddings[-1:])
    for _ in range(2):  # the first batch must not modify the prefix cache
        with model.transformer.acquire_cache(prefix_cache) as forward:
            actual = [forward({1: chunk[:1], 0: chunk})[0] for chunk in chunks]
        torch.testing.assert_close(torch.stack(actual), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", [Layout(), Layout(format="paper", rotation="yaw")])
def test_checkpoint_round_trip_preserves_format_and_detections(tmp_path, layout):
    vlm = create_tiny_vlm("paper", layout)
    checkpoint.save_checkpoint(vlm, tmp_path)
    manifest = json.loads((tmp_path / "la3d.json").read_text())
    assert (manifest["version"], manifest["format"]) == (1, layout.format)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".json", ".safetensors", ".jinja"}
    records = run_query(checkpoint.load_checkpoint(tmp_path, torch.float32))
    assert records == run_query(vlm)
    assert {"object", "cup"} <= {record["label"] for record in records}
    (tmp_path / "la3d.json").write_text(json.dumps(manifest | {"version": 2}))
    with pytest.raises(InputError, match="cannot read model and version"):
        Detector.load(str(tmp_path))


@pytest.mark.parametrize("architecture", ["paper", "llava_gemma"])
def test_auto_precision_quantizes_only_supported_architectures(architecture, monkeypatch):
    monkeypatch.setattr("la3d.decoding.quantization.has_packed_float16", lambda _: False)
    monkeypatch.setattr("la3d.decoding.quantization.has_int4", lambda _: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Namespace(total_memory=1))
    vlm = create_tiny_vlm(architecture, Layout())
    if architecture == "paper":
        assert select_precision(vlm.hf_model, CPU) == "int4"
    else:
        with pytest.raises(InputError, match="gemma2 model is not supported"):
            VlmModel(vlm, CPU, "int4")
        assert VlmModel(vlm, CPU, "auto").precision == "float32"


@pytest.mark.skipif(not has_packed_float16(CPU), reason="needs an x86 CPU")
def test_auto_precision_on_cpu_matches_full_precision():
    vlm = create_tiny_vlm("paper", Layout())
    auto_detector = Detector(VlmModel(deepcopy(vlm), CPU, "auto"))
    assert auto_detector.setup == "cpu in float16"
    detections = auto_detector.detect(IMAGE, VGA, QUERY)
    references = Detector(VlmModel(vlm, CPU, "full")).detect(IMAGE, VGA, QUERY)
    for actual, expected in zip(detections, references, strict=True):
        assert actual.box.corners() == pytest.approx(expected.box.corners(), rel=0.01, abs=0.01)


def test_directory_of_a_non_vlm_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match="nor the config"):
        Detector.load(str(tmp_path))


@pytest.mark.parametrize(
    ("width", "height", "tile_count"), [(640, 480, 1), (1242, 375, 3), (4000, 3000, 13)]
)
def test_paper_model_tiles_images_and_renders_its_chat_template(width, height, tile_count):
    vision_config = VISION_CONFIG | {"image_size": 28, "patch_size": 14}
    composition = Composition(vision=vision_config, language=LANGUAGE_CONFIG)
    _, processor = compose_model(composition, torch.float32)
    chat = ChatTemplate(processor)
    prefix, inputs = chat.preprocess_images([np.zeros((height, width, 3), np.uint8)])
    assert inputs["pixel_values"].shape == (tile_count, 3, 448, 448)
    assert processor.decode(prefix.tokens + chat.generation_prompt).endswith(
        f"<|im_start|>user\n<IMG_START>{'<IMG_CONTEXT>' * 256 * tile_count}<IMG_END>\n"
        "<|im_end|>\n<|im_start|>assistant\n"
    )


def test_smolvlm_tile_count_is_limited_by_the_pixel_count():
    chat = ChatTemplate(AutoProcessor.from_pretrained(SMOLVLM))
    images = [np.zeros((*shape, 3), np.uint8) for shape in [(480, 640), (720, 1280), (1024, 1024)]]
    prefix, inputs = chat.preprocess_images(images)
    assert inputs["pixel_values"].shape == (1, 1 + 1 + 5, 3, 512, 512)
    assert prefix.tokens.count(chat.processor.image_token_id) == 7 * 64


@torch.no_grad()
def test_composed_vision_encoder_equals_siglip(demo_scene):
    composition = Composition(vision=SIGLIP[0], language=LANGUAGE_CONFIG, tile=224)
    hf_model, processor = compose_model(composition, torch.float32)
    _, inputs = ChatTemplate(processor).preprocess_images([demo_scene.image])
    pixels = inputs["pixel_values"][-1:]
    expected = SiglipVisionModel.from_pretrained(SIGLIP[0])(pixels).last_hidden_state
    torch.testing.assert_close(hf_model.model.vision_tower(pixels).last_hidden_state, expected)


def test_control_tokens_in_user_text_are_tokenized_as_text(smolvlm):
    for chat in (smolvlm.chat, create_tiny_vlm("paper", Layout()).chat):
        control_tokens = chat.processor.tokenizer.get_added_vocab()
        text = f"a {''.join(control_tokens)} <no_object/> é椅"
        assert not set(chat.encode(text)) & set(control_tokens.values())
        assert chat.processor.decode(list(chat.encode(text))) == text


def test_unmodified_qwen3_vl_loads_and_supports_every_prompt_type(tmp_path):
    vlm = create_tiny_vlm("qwen3_vl", None)
    vlm.hf_model.save_pretrained(tmp_path)
    vlm.chat.processor.save_pretrained(tmp_path)
    detections = Detector.load(str(tmp_path)).detect(IMAGE, VGA, QUERY)
    boxes_2d = {detection.prompt: detection.box_2d for detection in detections}
    assert (boxes_2d[1][:2] <= (301, 201)).all() and (boxes_2d[1][2:] >= (299, 199)).all()
    assert boxes_2d[2] == pytest.approx([10, 20, 200, 300])
    for detection in detections:
        assert detection.covariance[2, 2] ** 0.5 > 0.25 * detection.box.center[2]


def test_grammar_constrains_smolvlm_to_valid_json(smolvlm, demo_scene):
    model = VlmModel(smolvlm, CPU)
    query = Query(boxes=[BoxPrompt(MOTORCYCLE_BOX, "motorcycle")])
    frame = Frame.from_image(demo_scene.image, demo_scene.camera, None)
    with torch.inference_mode():
        [prompt] = model.build_prompts(model.encode_image(demo_scene.image), frame, query, [], 0)
    text = smolvlm.chat.processor.decode(decode_tokens(model, [prompt])[0])
    [record] = json.loads(text.removeprefix("```json"))
    assert list(record) == ["bbox_2d", "bbox_3d", "label"]
    assert len(record["bbox_3d"]) == 9
    [detection] = Detector(model).detect(demo_scene.image, demo_scene.camera, query)
    assert detection.box.extents == pytest.approx(record["bbox_3d"][3:6])


def test_qwen_cookbook_boxes_are_upright():
    for text in COOKBOOK_CARS:
        car = parse_cookbook_box(text)
        assert abs(car.rotation[1, 1]) > 0.99 and abs(car.rotation[2, 0]) > 0.99
        assert car.dimensions == pytest.approx([1.8, 1.6, 4.45], abs=0.11)
    for text in COOKBOOK_FURNITURE:
        assert abs(parse_cookbook_box(text).rotation[:, 1] @ (0.07, 0.92, 0.38)) > 0.99


@pytest.mark.parametrize("zoom", [1, 1.3])
def test_qwen_format_scales_depth_with_the_focal_length(zoom):
    car = parse_cookbook_box(COOKBOOK_CARS[1])
    fractions = STREET_CAMERA.project_box(car) / get_image_scale(STREET_CAMERA)
    bbox_2d = np.round(1000 * fractions).astype(int).tolist()
    bbox_3d = COOKBOOK_CARS[1].replace(" ", ", ")
    object_text = f'bbox_2d": {bbox_2d}, "bbox_3d": [{bbox_3d}], "label": "car'
    response = '```json\n[\n\t{"' + '"},\n\t{"'.join([object_text] * 4) + '"}\n]'
    qwen_format = qwen.QwenFormat(encode_bytes)
    constraints = DecodingConstraints(label=encode_bytes(qwen.LABEL_PREFIX + "car"))
    grammar = feed_tokens(Grammar(constraints, qwen_format), encode_bytes(response))
    assert grammar.truncated
    [decoded] = grammar.objects
    camera = replace(STREET_CAMERA, fx=zoom * STREET_CAMERA.fx, fy=zoom * STREET_CAMERA.fy)
    estimate = qwen_format.decode_box(decoded.numbers, decoded.variances, camera, True)
    assert estimate.box.center == pytest.approx(car.center * (1, 1, zoom), rel=0.06)


@given(rngs)
def test_translation_fit_corrects_the_range_of_truncated_boxes_too(rng):
    center = rng.uniform((-3, -1, 5), (3, 1, 9))
    expected = create_box(center, rng.uniform(0.5, 2, 3), rng.normal(0, 2, 3))
    initial = Box3D(center * rng.uniform(0.6, 1.6), expected.dimensions, expected.rotation)
    fitted = fit_translation_to_box_2d(initial, VGA.clip_boxes(VGA.project_box(expected)), VGA)
    assert fitted.corners() == pytest.approx(expected.corners(), abs=0.05)
