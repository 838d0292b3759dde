"""The values of the `precision` option. This module must not import torch."""

from typing import Literal, get_args

Precision = Literal["auto", "full", "fp8", "int4"]
PRECISIONS = get_args(Precision)
PRECISION_HELP = (
    "auto is the fastest safe precision; full uses at least 16 bits; fp8 and int4 are for VLMs"
)
