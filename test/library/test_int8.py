"""The int8 encoders against the float encoders that they were converted from."""

import numpy as np
import pytest

from la3d import Detector, Query
from la3d.models.edge.encoders.onnx_session import HAS_INT8


@pytest.mark.skipif(not HAS_INT8, reason="needs ONNX Runtime")
def test_int8_box_centers_are_close_to_full_precision(demo_scene, detector):
    quantized = detector if detector.setup.startswith("cpu") else Detector.load("edge", "cpu")
    reference = Detector.load("edge", "cpu", "full")
    assert quantized.setup == "cpu in int8"
    assert reference.setup != quantized.setup
    query = Query(phrases=["nearest motorcycle"], clicks=[(400, 220)])
    actual, expected = (
        np.array(
            [
                result.box.center
                for result in model.detect(demo_scene.image, demo_scene.camera, query)
            ]
        )
        for model in (quantized, reference)
    )
    assert actual.shape == expected.shape == (2, 3)
    assert 0 < np.abs(actual - expected).max() < 0.12
