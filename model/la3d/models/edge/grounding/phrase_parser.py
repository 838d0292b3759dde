"""Parses a phrase into a category, a description, a selector and a spatial relation."""

import re
from dataclasses import dataclass, replace
from functools import cache

from la3d.core.categories import BACKGROUND_NAMES, get_subcategories, load_categories
from la3d.errors import InvalidQueryError

COLORS = (
    "red", "orange", "yellow", "green", "blue", "purple", "pink", "brown", "black", "grey", "white",
)  # fmt: skip
LEAD_IN_REGEX = re.compile(
    r"^(please )?(where (is|are) |where's |(find|locate|detect|show)( me)? )?"
    r"(all (of )?)?((the|an?|any|every|some|my) )?"
)
OBSERVER_PATTERN = "(me|(the )?(camera|robot))"
SELECTOR_PATTERNS = {
    "leftmost": r"^(left ?most|left) | (on|to|at) the (far )?left( side)?$",
    "rightmost": r"^(right ?most|right) | (on|to|at) the (far )?right( side)?$",
    "most central": r"^(middle|central) | (in|at) the (middle|center|centre)$",
    "nearest": (
        r"^(nearest|closest) | (nearest|closest)$"
        rf"| (near(est)?|closest|close)( to)? {OBSERVER_PATTERN}$"
    ),
    "farthest": rf"^f[au]rthest | (f[au]rthest|far)( away)?( from {OBSERVER_PATTERN})?$",
    "largest": r"^(largest|biggest) ",
    "smallest": r"^smallest ",
}
SIDE_PATTERN_TEMPLATE = "((to|on|at) the )?{} (side )?of"
RELATION_PATTERNS = {
    "left of": SIDE_PATTERN_TEMPLATE.format("left"),
    "right of": SIDE_PATTERN_TEMPLATE.format("right"),
    "in front of": "in front of",
    "behind": "behind",
    "next to": "next to|beside|near|close to|by|at",
    "on": "on( top of)?",
    "in": "in|inside( of)?",
    "under": "under(neath)?|below|beneath",
    "above": "above|over",
}
RELATION_REGEX = re.compile(
    r"( (that|which|who) (is|are))? "
    rf"(?P<relation>{'|'.join(RELATION_PATTERNS.values())}) (?P<reference>.+)"
)
# These have no box, so they cannot be reference objects.
NON_OBJECT_REGEX = re.compile(
    rf"\b({'|'.join(BACKGROUND_NAMES)}|ground|street|corner|front|back|top|bottom|side|distance"
    r"|background|foreground|kitchen|image|me|you|us|it|the|an?)s?$"
)
# Appearance features cannot test these words, so a match would silently ignore them.
UNSUPPORTED_QUALIFIER_REGEX = re.compile(
    r"\b(on|in|at|by|under|underneath|above|below|over|behind|beside|between|near|next|inside"
    r"|outside|to|from|left|right|middle|center|centre|first|second|third|last|two|three|four|five"
    r"|(near|clos|farth|furth|larg|bigg|small|tall|short|high|low)(est|er)|\w+most"
    r"|beneath|no|not|without|except|and|or)\b"
)
DETAIL_SEPARATOR_REGEX = re.compile(r" (?:with|wearing|holding|carrying|of) ")
REPLICA_REGEX = re.compile(r"\b(toy|miniature|plush|stuffed) | (figurine|replica)s?$")
PLURAL_TO_SINGULAR_SUFFIXES = (
    ("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("ves", "fe"),
    ("men", "man"), ("children", "child"), ("mice", "mouse"), ("people", "person"),
    ("geese", "goose"), ("cacti", "cactus"),
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Phrase:
    """A parsed phrase. `str` gives its interpretation, for the user."""

    text: str
    """The normalized text to match, without the selector and the relation."""
    name: str
    """The known name in `text`, or empty."""
    selector: str
    """A key of SELECTOR_PATTERNS, or empty."""
    relation: str = ""
    """A key of RELATION_PATTERNS, or empty."""
    reference: "Phrase | None" = None
    """The object of `relation`. It has no relation of its own."""
    reference_label: str = ""
    """The words from which `reference` was parsed, which label its detections."""

    @property
    def category(self) -> str:
        """The category of `name`, or empty."""
        return get_categories_by_name().get(self.name, "")

    @property
    def size_name(self) -> str:
        """The text that selects the size prior."""
        return self.name or self.text

    @property
    def has_description(self) -> bool:
        """Whether `text` has a known name and further words."""
        return bool(self.name) and self.text != self.name

    @property
    def color(self) -> str:
        """The description if it is exactly one of COLORS, or else empty."""
        return next((color for color in COLORS if self.text == f"{color} {self.name}"), "")

    def __str__(self) -> str:
        determiner = f"the {self.selector}" if self.selector else "any"
        relation = f", {self.relation} {self.reference}" if self.reference else ""
        description = f" that looks like '{self.text}'"
        if not self.name:
            return f"{determiner} region{description}, which is no known name{relation}"
        return (
            f"{determiner} {self.category}{description if self.has_description else ''}{relation}"
        )


def parse_phrase(phrase: str, strict: bool = True) -> Phrase:
    """Parse `phrase`. Unless `strict`, parse no relation and reject nothing.

    Raises:
        InvalidQueryError: `phrase` has a qualifier that a match would have to ignore.
    """
    selector, text = _split_selector(_normalize_phrase(phrase))
    if not strict or _find_known_name(text):
        return _parse_object(text, selector)
    match = RELATION_REGEX.search(text)
    if not match:
        _check_qualifiers(text, phrase)
        return _parse_object(text, selector)

    relation = next(
        name
        for name, pattern in RELATION_PATTERNS.items()
        if re.fullmatch(pattern, match["relation"])
    )
    reference_label = _normalize_phrase(match["reference"])
    reference_selector, reference_text = _split_selector(reference_label)
    reference = _parse_object(reference_text, reference_selector)
    if NON_OBJECT_REGEX.search(_mask_names(reference_label)) and not reference.name:
        raise _create_qualifier_error(f"{match['relation']} {match['reference']}", phrase)
    _check_qualifiers(reference_text, phrase)

    subject_text = text[: match.start()]
    if relation == "in" and (
        reference_label in COLORS or reference.category in get_subcategories("clothes")
    ):
        text = f"{subject_text} wearing {reference_label}"
        _check_qualifiers(text, phrase)
        return _parse_object(text, selector)
    _check_qualifiers(subject_text, phrase)
    subject = _parse_object(subject_text, selector)
    return replace(subject, relation=relation, reference=reference, reference_label=reference_label)


@cache
def get_categories_by_name() -> dict[str, str]:
    """Return the category of each known name, synonyms included."""
    categories = load_categories().values()
    return {name: category.name for category in categories for name in category.names}


def _normalize_words(text: str) -> str:
    return " ".join(re.sub(r"[^\w']+|_", " ", text.casefold()).split())


def _normalize_phrase(phrase: str) -> str:
    return re.sub(r"\bgray\b", "grey", LEAD_IN_REGEX.sub("", _normalize_words(phrase)))


@cache
def _get_names_by_normalized_form() -> dict[str, str]:
    return {_normalize_words(name): name for name in get_categories_by_name()}


@cache
def _get_max_name_word_count() -> int:
    return max(len(name.split()) for name in _get_names_by_normalized_form())


def _list_singulars(text: str) -> list[str]:
    return [
        text.removesuffix(plural) + singular
        for plural, singular in PLURAL_TO_SINGULAR_SUFFIXES
        if text.endswith(plural)
    ]


def _find_known_name(text: str) -> str:
    """Return the known name that equals `text` or its singular, or else an empty string."""
    head, separator, tail = text.partition(" of ")  # "chests of drawers"
    forms = [text, *_list_singulars(text)]
    forms += [singular + separator + tail for singular in _list_singulars(head)]
    names = _get_names_by_normalized_form()
    return next((names[form] for form in forms if form in names), "")


def _mask_names(text: str) -> str:
    """Join the words of each known name in `text` with underscores, which preserves offsets.

    The patterns then match no part of a name, such as "first" or "of", as a qualifier.
    """
    words = text.split(" ")
    separators = [" "] * len(words)
    for start in range(len(words)):
        for end in range(start + 2, min(start + _get_max_name_word_count(), len(words)) + 1):
            if _find_known_name(" ".join(words[start:end])):
                separators[start : end - 1] = "_" * (end - 1 - start)
    return "".join(map(str.__add__, words, separators))[:-1]


def _split_trailing_name(words: list[str]) -> tuple[list[str], str]:
    """Return the modifiers before the longest known name that ends `words`, and that name."""
    for start in range(len(words)):
        if name := _find_known_name(" ".join(words[start:])):
            return words[:start], name
    return words, ""


def _split_selector(text: str) -> tuple[str, str]:
    """Return the selector of `text`, or an empty string, and the remaining text."""
    for selector, pattern in SELECTOR_PATTERNS.items():
        if re.search(pattern, text):
            return selector, re.sub(pattern, "", text, count=1)
    return "", text


def _parse_object(text: str, selector: str) -> Phrase:
    """Parse normalized `text` that has no selector and no relation."""
    if name := _find_known_name(text):
        return Phrase(text=name, name=name, selector=selector)
    subject = text[: len(DETAIL_SEPARATOR_REGEX.split(_mask_names(text))[0])]
    modifiers, name = _split_trailing_name(subject.split())
    category = get_categories_by_name().get(name)
    if REPLICA_REGEX.search(subject) and category not in get_subcategories("toy"):
        return Phrase(text=text, name="toy", selector=selector)
    if name and subject == text:
        text = " ".join([*modifiers, name])
    return Phrase(text=text, name=name, selector=selector)


def _check_qualifiers(text: str, phrase: str) -> None:
    """Raise InvalidQueryError if `text`, a part of `phrase`, has an unsupported qualifier."""
    if _find_known_name(text):
        return
    if match := UNSUPPORTED_QUALIFIER_REGEX.search(_mask_names(text)):
        raise _create_qualifier_error(match[0], phrase)


def _create_qualifier_error(qualifier: str, phrase: str) -> InvalidQueryError:
    return InvalidQueryError(
        f"cannot use {qualifier!r} in {phrase!r}: a phrase names one object, with an optional "
        f"description, at most one selector ({', '.join(SELECTOR_PATTERNS)}) and at most one "
        f"relation to another object ({', '.join(RELATION_PATTERNS)})"
    )
