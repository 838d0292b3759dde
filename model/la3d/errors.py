"""Errors caused by invalid input. Each message is one line that names the cause."""


class InputError(ValueError):
    """Base of every error that the caller can fix."""


class InvalidQueryError(InputError):
    """The phrases, clicks or boxes are invalid or unsupported."""


class BadCameraError(InputError):
    """The intrinsics are missing, impossible, or not those of the image."""


class BadImageError(InputError):
    """The color or depth image cannot be used."""
