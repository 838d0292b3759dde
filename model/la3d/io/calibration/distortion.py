"""Translates each tool's names of distortion models and coefficients to those of `Camera`."""

from la3d.errors import BadCameraError
from la3d.io.calibration.documents import Fields, normalize_name

COEFFICIENT_KEYS = ("distortion_coefficients", "distortion_coeffs", "dist_coeffs", "D")
MODEL_KEYS = ("camera_model", "distortion_model", "distortion_type", "model_type", "lens_model")
FISHEYE_FLAG_KEYS = ("fisheye_model", "fisheye", "is_fisheye", "use_fisheye")
MODEL_ALIASES = {
    "plumb_bob": ("radtan", "radial-tangential", "brown_conrady"),
    "rational_polynomial": (),
    "equidistant": ("equi", "fisheye", "kannala_brandt"),
    "none": (),
    "pinhole": (),  # a projection, to which Kalibr adds any distortion model
}
MODELS_BY_NAME = {
    normalize_name(name): model
    for model, aliases in MODEL_ALIASES.items()
    for name in (model, *aliases)
}


def parse_distortion(fields: Fields) -> tuple[str, tuple[float, ...]]:
    """Return the distortion model's name, as in `Camera.distortion_model`, and its coefficients.

    Raises:
        BadCameraError: The model is unsupported or ambiguous, or the fields contradict each other.
    """
    model = _parse_model(fields)
    coefficients = _parse_coefficients(fields)
    flags = [str(fields.get(key)).lower() for key in FISHEYE_FLAG_KEYS]
    is_flagged_fisheye = not {"1", "true", "yes"}.isdisjoint(flags)
    is_flagged_pinhole = not {"0", "false", "no"}.isdisjoint(flags)
    if is_flagged_fisheye and not model:
        model = "equidistant"
    has_conflicting_flag = is_flagged_pinhole if model == "equidistant" else is_flagged_fisheye
    if has_conflicting_flag:
        raise BadCameraError(f"its fisheye flag contradicts the distortion model {model}")
    if model == "equidistant":
        # Without coefficients, `Camera` would be a pinhole.
        return model, coefficients or (0.0,) * 4
    if model == "none":
        if any(coefficients):
            raise BadCameraError(f"distortion_model is none, with coefficients {coefficients}")
        return "plumb_bob", ()
    if not model and not is_flagged_pinhole and len(coefficients) == 4 and any(coefficients):
        raise BadCameraError(
            "4 distortion coefficients fit two distortion models; add `distortion_model: "
            "plumb_bob` (k1, k2, p1, p2) or `distortion_model: equidistant` (fisheye)"
        )
    default_model = "rational_polynomial" if len(coefficients) > 5 else "plumb_bob"
    return model or default_model, coefficients


def _parse_model(fields: Fields) -> str:
    """Return the distortion model that the file specifies, or an empty string."""
    fields_by_model = {}
    for key in MODEL_KEYS:
        if (name := fields.get(key)) is None:
            continue
        if not isinstance(name, str):
            raise BadCameraError(f"{key} must be the name of a distortion model")
        if normalize_name(name) not in MODELS_BY_NAME:
            raise BadCameraError(
                f"{key} {name!r} is not supported; calibrate with plumb_bob (radtan), "
                "rational_polynomial or equidistant (fisheye)"
            )
        fields_by_model[MODELS_BY_NAME[normalize_name(name)]] = f"{key} {name!r}"
    fields_by_model.pop("pinhole", None)
    if len(fields_by_model) > 1:
        raise BadCameraError(" contradicts ".join(fields_by_model.values()))
    if (xi := fields.get_numbers("xi")) is not None and xi.any():
        raise BadCameraError("xi belongs to an omnidirectional model, which is not supported")
    return next(iter(fields_by_model), "")


def _parse_coefficients(fields: Fields) -> tuple[float, ...]:
    coefficients = fields.get_numbers(*COEFFICIENT_KEYS)
    if coefficients is not None:
        return tuple(coefficients.tolist())
    # Ignoring coefficients under another key would give an undistorted camera.
    known_names = set(map(normalize_name, COEFFICIENT_KEYS + MODEL_KEYS))
    for key in fields.find_keys(r".*(dist(?!ance)|coef|radial).*|k[1-6c]|d\d"):
        if normalize_name(key) not in known_names:
            raise BadCameraError(
                f"cannot interpret {key!r}; list the coefficients in OpenCV's order under "
                "distortion_coefficients"
            )
    return ()
