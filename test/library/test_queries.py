"""Query validation, and the phrase parser of `edge`."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from la3d import BoxPrompt, Query
from la3d.core.categories import load_categories
from la3d.errors import InvalidQueryError
from la3d.models.edge.grounding.phrase_parser import (
    COLORS,
    RELATION_PATTERNS,
    SELECTOR_PATTERNS,
    get_categories_by_name,
    parse_phrase,
)
from la3d.postprocessing.spatial_filters import SELECTORS, select_detection
from support.builders import VGA, create_box, create_detection


def test_text_is_split_at_separators_and_whitespace_is_normalized():
    assert Query.from_text(" red  mug,,chair;\r\nsofa\t\n").phrases == ("red mug", "chair", "sofa")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "query is empty"),
        ({"phrases": [" \0"]}, "phrase is empty"),
        ({"phrases": "chair"}, "must be a list"),
        ({"phrases": ["a" * 201]}, "limit is 200"),
        ({"phrases": ["a"] * 101}, "limit is 100"),
        ({"clicks": [(1, 1)] * 301}, "limit is 300"),
        ({"clicks": [(640, 1)]}, "outside the 640x480"),
        ({"clicks": [(float("nan"), 1)]}, "outside"),
        ({"boxes": [BoxPrompt((9, 1, 2, 5))]}, "x1 < x2"),
        ({"boxes": [BoxPrompt((700, 1, 800, 5))]}, "less than a pixel"),
    ],
)
def test_invalid_query_error_names_the_cause(fields, message):
    with pytest.raises(InvalidQueryError, match=message):
        Query(**fields).check_bounds(VGA)


@pytest.mark.parametrize(
    ("phrase", "interpretation"),
    [
        ("Chairs", "any chair"),
        ("COUCHES", "any sofa"),
        ("night_stand", "any night stand"),
        ("bookshelves", "any bookshelf"),
        ("people", "any person"),
        ("glasses", "any glasses"),
        ("hot dog", "any hot dog"),
        ("a chest of drawers", "any dresser"),
        ("Where is the red mug?", "any mug that looks like 'red mug'"),
        ("person with a hat", "any person that looks like 'person with a hat'"),
        ("the chair on the left", "the leftmost chair"),
        ("nearest gray cars", "the nearest car that looks like 'grey car'"),
        ("the cup on top of the table", "any cup, on any table"),
        ("nearest chair to the left of the bed", "the nearest chair, left of any bed"),
        ("person in red", "any person that looks like 'person wearing red'"),
        ("toy car", "any toy car"),
        ("sextant", "any region that looks like 'sextant', which is no known name"),
    ],
)
def test_phrase_interpretation(phrase, interpretation):
    assert str(parse_phrase(phrase)) == interpretation


@pytest.mark.parametrize(
    ("phrase", "qualifier"),
    [
        ("the cup on the floor", "on the floor"),
        ("cup between the plates", "between"),
        ("cup on the table by the bed", "by"),
        ("cup on the table beneath the lamp", "beneath"),
        ("second chair", "second"),
        ("not a dog", "not"),
        ("chair and table", "and"),
        ("nearest chair on the left", "nearest"),
    ],
)
def test_unsupported_qualifier_is_rejected(phrase, qualifier):
    with pytest.raises(InvalidQueryError, match=f"cannot use '{qualifier}'"):
        parse_phrase(phrase)


def test_every_known_name_parses_to_its_category():
    for category in load_categories().values():
        assert {parse_phrase(name).category for name in category.names} == {category.name}


@given(st.text(max_size=30) | st.lists(st.sampled_from(["the", "left", "of", "cup"])).map(" ".join))
def test_any_text_is_parsed_or_rejected(text):
    with suppress(InvalidQueryError):
        for phrase in Query.from_text(text).phrases:
            assert phrase.isprintable() and parse_phrase(phrase).text


@pytest.mark.parametrize("selector", sorted({*SELECTOR_PATTERNS, *SELECTORS}))
def test_each_selector_has_a_pattern_and_selects_one_match(selector):
    near = create_detection(create_box((1, 0, 2)), (400, 0, 500, 90))
    far = create_detection(create_box((-1, 0, 5), (2, 2, 2)))
    expected = near if selector in ("nearest", "rightmost", "smallest") else far
    assert selector in SELECTOR_PATTERNS
    assert select_detection([far, near], selector) == [expected]


def test_selector_does_not_filter_other_prompts(detector, demo_scene):
    query = Query(phrases=["nearest motorcycle"], clicks=[(400, 220)])
    detections = detector.detect(demo_scene.image, demo_scene.camera, query, threshold=0.01)
    assert sorted(detection.prompt for detection in detections) == [0, 1]


def test_reference_object_is_parsed_with_its_phrase():
    phrase = parse_phrase("the cup on the nearest red tables")
    assert phrase.reference == parse_phrase("nearest red table")
    assert phrase.reference_label == "nearest red tables"


def pluralize_name(name):
    head, of, rest = name.partition(" of ")
    if head.endswith("s"):
        return name
    if head.endswith("y") and head[-2] not in "aeiou":
        return f"{head[:-1]}ies{of}{rest}"
    return f"{head}{'es' if head.endswith(('x', 'ch', 'sh')) else 's'}{of}{rest}"


def test_every_known_name_keeps_its_category_in_a_phrase():
    for index, (name, category) in enumerate(get_categories_by_name().items()):
        color = COLORS[index % len(COLORS)]
        selector = list(SELECTORS)[index % len(SELECTORS)]
        relation = list(RELATION_PATTERNS)[index % len(RELATION_PATTERNS)]
        phrase = parse_phrase(
            f"the {selector.removeprefix('most ')} {color} {name} {relation} the table"
        )
        assert (phrase.category, phrase.color, phrase.selector) == (category, color, selector), name
        assert (phrase.relation, phrase.reference.text) == (relation, "table"), name
        for text in (f"old shiny {name}", f"{name} on the left", f"{color} {name} with a label"):
            assert parse_phrase(text).category == category, text
        # Some plurals are names of their own: "glasses", "shelves".
        plural = pluralize_name(name)
        expected_category = get_categories_by_name().get(plural, category)
        assert parse_phrase(f"{color} {plural}").category == expected_category, plural
        for text in (name, f"{color} {name}", f"nearest {color} {name}", f"{name} on the right"):
            phrase = parse_phrase(f"cup behind the {text}")
            assert (phrase.category, phrase.reference.category) == ("cup", category), text


@pytest.mark.parametrize(
    ("phrase", "category"),
    [
        ("white chests of drawers", "dresser"),
        ("red first-aid kit", "first aid kit"),
        ("red toy car", "toy car"),
        ("red toy horse", "toy"),
        ("toy robot dog", "toy"),
        ("blue bag of apples", "bag"),
        ("person holding a first aid kit", "person"),
        ("plate next to the glass of water", "plate"),
    ],
)
def test_words_of_a_name_are_not_qualifiers(phrase, category):
    assert parse_phrase(phrase).category == category


def test_qualifier_before_a_multiword_name_is_rejected():
    with pytest.raises(InvalidQueryError, match="cannot use 'first'"):
        parse_phrase("the first first aid kit")
