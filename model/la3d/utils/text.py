"""Makes untrusted text safe to print."""


def escape_control_characters(text: str) -> str:
    """Replace each unprintable character, line ends included, with its Python escape sequence."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )
