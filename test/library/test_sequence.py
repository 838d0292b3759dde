"""The sequence formats, the grammar and teacher forcing."""

from dataclasses import replace
from itertools import compress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from la3d.geometry.boxes_2d import get_bounding_box, get_box_centers
from la3d.sequence.formats import compact
from la3d.sequence.formats.paper import PaperFormat
from la3d.sequence.formats.qwen import QwenFormat
from la3d.sequence.grammar import DecodingConstraints, Grammar
from la3d.sequence.layout import LAYOUT_CHOICES, YAW, Layout
from la3d.sequence.teacher_forcing import TargetSequence, order_objects
from support.builders import VGA, create_box, create_random_box, encode_bytes, feed_tokens, rngs

BOXES = np.array([[0.1, 0.2, 0.5, 0.6], [0, 0, 1, 1], [0.7, 0.7, 0.71, 0.9]])
CLICKS = np.array([[0.3, 0.8], [0, 0], [0.9999, 0.9999]])
CONSTRAINTS = [
    DecodingConstraints(max_objects=3),
    DecodingConstraints(boxes=BOXES),
    *(DecodingConstraints(click=click) for click in CLICKS),
]
NUMBERS = np.array([0, 0.025, 0.5, 1, -1.5, -0.001, 12.349, 0.6, 1.7, 0.002, 0.5, 0.25, 1])
FIRST_ADDED_TOKEN = 256
ADDED_TOKEN_TEXTS = {compact.END: "<end>", compact.NO_OBJECT: "<no_object/>"}


def create_format(layout):
    if layout.format == "compact":
        return compact.CompactFormat(layout, FIRST_ADDED_TOKEN)
    return PaperFormat(layout, FIRST_ADDED_TOKEN, encode_bytes)


layouts = (
    st.fixed_dictionaries({key: st.sampled_from(values) for key, values in LAYOUT_CHOICES.items()})
    .filter(lambda fields: fields["serialization"] != "clustered" or fields["chain"] == "2d_3d")
    .map(lambda fields: Layout(**fields))
)
formats = layouts.map(create_format) | st.just(QwenFormat(encode_bytes))


def create_visible_object(rng, is_yaw_only, x):
    rotation_vector = rng.normal(0, 2, 3) * ((0, 1, 0) if is_yaw_only else 1)
    center = (1.5 * x, rng.uniform(-0.5, 0.5), rng.uniform(5, 6))
    box = create_box(center, rng.uniform(0.4, 1, 3), rotation_vector)
    return VGA.project_box(box), box


def create_random_object(rng):
    box = create_random_box(rng, (1, 0.5, 5))
    return get_bounding_box(VGA.project(box.corners())), box


def run_grammar(grammar, select_index):
    while allowed := grammar.allowed:
        index = select_index(len(allowed))
        grammar.accept(allowed[index], (np.arange(len(allowed)) == index).astype(float))
    return grammar


def format_paper_target(object_numbers, is_2d_only=False, constraints=None, **layout_fields):
    """Return the text of the target sequence, and the part of it that has a loss."""
    sequence_format = create_format(Layout(format="paper", **layout_fields))
    constraints = constraints or DecodingConstraints()
    target = TargetSequence(constraints, sequence_format, object_numbers, is_2d_only)
    texts = [
        chr(token) if token < FIRST_ADDED_TOKEN else ADDED_TOKEN_TEXTS[token - FIRST_ADDED_TOKEN]
        for token in target.tokens
    ]
    return "".join(texts), "".join(compress(texts, target.loss_mask))


@given(rngs)
def test_compact_numbers_round_trip(rng):
    box_2d, box = create_random_object(rng)
    decoded_box_2d, decoded_box = compact.from_numbers(compact.to_numbers(box_2d, box, VGA), VGA)
    assert decoded_box_2d == pytest.approx(box_2d)
    assert decoded_box.corners() == pytest.approx(box.corners())


@given(rngs)
def test_3d_numbers_are_invariant_to_intrinsics(rng):
    camera = replace(VGA, fx=1400, fy=1300, cx=100, width=1920)
    box_2d, box = create_random_object(rng)
    numbers = compact.to_numbers(get_bounding_box(camera.project(box.corners())), box, camera)
    assert numbers[4:] == pytest.approx(compact.to_numbers(box_2d, box, VGA)[4:])


@given(rngs)
def test_quantization_error_is_below_two_percent(rng):
    box_2d, box = create_random_object(rng)
    numbers = compact.to_numbers(box_2d, box, VGA)
    for index, slot in enumerate(compact.SLOTS[4:], 4):
        numbers[index] = slot.values[slot.encode_value(numbers[index]) - slot.tokens.start]
    _, quantized = compact.from_numbers(numbers, VGA)
    assert np.linalg.norm(quantized.center - box.center) < 0.02 * np.linalg.norm(box.center)
    assert quantized.dimensions == pytest.approx(box.dimensions, rel=0.02)


def test_circular_slot_interpolates_across_the_wraparound():
    slot = compact.SLOTS[YAW]
    probabilities = np.zeros(len(slot.tokens))
    probabilities[[0, -1]] = 0.5
    value, variance = slot.decode_token(slot.tokens[0], slot.tokens, probabilities)
    assert value == pytest.approx(-np.pi)
    assert variance < slot.step**2


@given(rngs)
def test_position_covariance_matches_sampling(rng):
    numbers = compact.to_numbers(*create_random_object(rng), VGA)
    variances = np.r_[np.zeros(4), np.full(9, 1e-4)]
    covariance = compact.compute_covariance(numbers, variances, VGA)
    samples = rng.normal(numbers, variances**0.5, (300, 13))
    centers = [compact.from_numbers(sample, VGA)[1].center for sample in samples]
    expected = np.cov(centers, rowvar=False)
    assert np.diag(covariance)[:3] == pytest.approx(np.diag(expected), rel=0.35)
    assert np.linalg.eigvalsh(covariance).min() > 0


@given(formats, st.sampled_from(CONSTRAINTS), rngs)
def test_every_allowed_path_decodes_to_valid_boxes(sequence_format, constraints, rng):
    grammar = Grammar(constraints, sequence_format)
    run_grammar(grammar, lambda count: rng.choice([0, count - 1, rng.integers(count)]))
    is_anchored = constraints.has_2d_anchor(sequence_format.layout)
    for decoded in grammar.objects:
        estimate = sequence_format.decode_box(decoded.numbers, decoded.variances, VGA, is_anchored)
        box = estimate.box
        assert (estimate.box_2d[:2] < estimate.box_2d[2:]).all()
        assert np.isfinite(box.corners()).all() and np.isfinite(estimate.covariance).all()
        assert min(box.center[2], *box.dimensions, *np.diag(estimate.covariance)) > 0
        if constraints.click is not None and sequence_format.layout.chain != "3d":
            assert (decoded.numbers[:2] - 1e-3 <= constraints.click).all()
            assert (decoded.numbers[2:4] + 1e-3 >= constraints.click).all()
    if constraints.boxes is not None:
        assert [decoded.numbers[:4].tolist() for decoded in grammar.objects] == BOXES.tolist()
    if constraints.click is not None:
        assert len(grammar.objects) == 1


@given(rngs)
def test_each_proposal_is_lifted_once(rng):
    grammar = Grammar(DecodingConstraints(proposals=BOXES), compact.CompactFormat())
    run_grammar(grammar, rng.integers)
    assert sorted(decoded.source_index for decoded in grammar.objects) == [0, 1, 2]


@given(layouts, st.sampled_from(["text", "box", "click"]), st.integers(1, 3), rngs)
def test_target_sequences_parse_to_their_ground_truth(layout, prompt_type, object_count, rng):
    objects = [
        create_visible_object(rng, layout.is_yaw_only, x) for x in range(-1, object_count - 1)
    ]
    fractions = np.array([box_2d for box_2d, _ in objects]) / compact.get_image_scale(VGA)
    constraints = DecodingConstraints()
    if prompt_type == "box":
        names = [encode_bytes(" chair")] * object_count
        constraints = DecodingConstraints(boxes=fractions, names=names)
    elif prompt_type == "click":
        constraints = DecodingConstraints(click=get_box_centers(fractions[0]))
        objects = objects[:1]
    sequence_format = create_format(layout)
    target = TargetSequence.from_boxes(constraints, sequence_format, objects, VGA)
    grammar = feed_tokens(Grammar(constraints, sequence_format), target.tokens)
    is_anchored = constraints.has_2d_anchor(layout)
    for decoded, (box_2d, box) in zip(grammar.objects, objects, strict=True):
        estimate = sequence_format.decode_box(decoded.numbers, decoded.variances, VGA, is_anchored)
        assert estimate.box_2d == pytest.approx(box_2d, abs=20 if layout.chain == "3d" else 0.5)
        assert estimate.box.corners() == pytest.approx(box.corners(), abs=0.2)


@pytest.mark.parametrize(
    ("layout_fields", "template"),
    [
        ({}, " {q}{b},{q}{b}<end>"),
        ({"chain": "3d_2d"}, " {b}{q},{b}{q}<end>"),
        ({"chain": "3d"}, " {b},{b}<end>"),
        ({"serialization": "clustered"}, " {q},{q}<end>{b}{b}"),
        ({"chain": "3d", "parts": "rotation_size_center"}, " [{r},{s},{c}],[{r},{s},{c}]<end>"),
        ({"chain": "3d", "rotation": "yaw"}, " [{c},{s},0.50],[{c},{s},0.50]<end>"),
    ],
)
def test_paper_format_text_follows_the_layout(layout_fields, template):
    """In the paper's notation, q is the 2D box, and b the center, size and rotation."""
    parts = {"c": "-1.50,0.00,12.35", "s": "0.60,1.70,0.01", "r": "0.50,0.25,1.00"}
    parts |= {"q": "[0,25,500,1000]", "b": "[{c},{s},{r}]".format(**parts)}
    expected = template.format(**parts)
    assert format_paper_target([NUMBERS, NUMBERS], **layout_fields) == (expected, expected)


def test_paper_format_text_of_empty_and_2d_targets():
    assert format_paper_target([])[0] == "<no_object/>"
    assert format_paper_target([], is_2d_only=True)[0] == "None"
    text, _ = format_paper_target([NUMBERS[:4]] * 2, is_2d_only=True)
    assert text == " [0,25,500,1000],[0,25,500,1000]<end>"


def test_loss_mask_excludes_tokens_fixed_by_the_prompt():
    constraints = DecodingConstraints(boxes=NUMBERS[None, :4], names=[encode_bytes("cup")])
    text, loss_text = format_paper_target([NUMBERS], constraints=constraints)
    assert text == f" cup[0,25,500,1000]{loss_text}<end>"


def test_order_objects_follows_the_layout():
    rng = np.random.default_rng(0)

    def get_order(name):
        return tuple(order_objects(Layout(order=name), BOXES[[2, 0, 1]], np.array([5, 1, 3]), rng))

    assert get_order("near_to_far") == (1, 2, 0)
    assert get_order("left_to_right") == (2, 1, 0)
    assert len({get_order("random") for _ in range(50)}) == 6


def test_max_objects_truncates_the_sequence():
    rng = np.random.default_rng(0)
    grammar = Grammar(DecodingConstraints(max_objects=3), compact.CompactFormat())
    run_grammar(grammar, lambda count: 0 if count == 2 else rng.integers(count))
    assert len(grammar.objects) == 3
    assert grammar.truncated


def test_duplicates_are_dropped_and_truncate_the_sequence():
    grammar = run_grammar(Grammar(DecodingConstraints(), compact.CompactFormat()), lambda _: 0)
    assert len(grammar.objects) == 1
    assert grammar.truncated
    assert len(grammar.tokens) == 4 * 14 + 1
