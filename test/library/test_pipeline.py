from dataclasses import replace

import numpy as np
import pytest

from la3d import BoxPrompt, Query
from la3d.core.sensor_frame import SensorFrame
from la3d.geometry.poses import BODY_IN_OPTICAL, Pose
from la3d.geometry.rotations import rotation_about_axis
from la3d.models.edge import model as edge_model
from la3d.pipeline import Pipeline, TargetFrame
from la3d.postprocessing.tracking import Tracker
from support.builders import MOTORCYCLE_BOX

QUERY = Query(boxes=[BoxPrompt((520, 170, 640, 260), "box"), BoxPrompt(MOTORCYCLE_BOX)])
CAMERA_POSE = Pose(rotation_about_axis(1, 0.02), np.array([0.12, 0, 0]))
TARGET_POSE = Pose(rotation_about_axis(2, 1.0), np.array([5.0, -2, 1]))


@pytest.fixture
def frame(demo_scene):
    return SensorFrame(image=demo_scene.image, camera=demo_scene.camera, camera_pose=CAMERA_POSE)


def get_centers(detections):
    return np.array([detection.box.center for detection in detections])


def test_output_has_the_detectors_boxes_in_each_frame(detector, frame):
    streamed = []
    output = Pipeline(detector).process_frame(
        frame,
        QUERY,
        target_frame=TargetFrame("map", lambda: TARGET_POSE),
        on_detection=streamed.append,
    )
    expected = get_centers(detector.detect(frame.image, frame.camera, QUERY))
    assert (get_centers(output.camera_detections) == expected).all()
    assert get_centers(output.detections) == pytest.approx(CAMERA_POSE.apply(expected))
    in_target = TARGET_POSE.apply(CAMERA_POSE.apply(expected))
    assert get_centers(output.target_detections) == pytest.approx(in_target)
    assert sorted(each.range for each in streamed) == [each.range for each in output.detections]


def test_missing_target_pose_keeps_detections_and_track_ids(detector, frame):
    pipeline = Pipeline(detector, Tracker())
    first, second = (
        pipeline.process_frame(
            replace(frame, stamp_s=stamp_s),
            QUERY,
            target_frame=TargetFrame("map", lambda pose=pose: pose),
        )
        for stamp_s, pose in ((1.0, TARGET_POSE), (1.1, None))
    )
    assert second.target_detections is None
    assert [each.id for each in first.detections] == [each.id for each in second.detections]
    assert len({each.id for each in second.detections} - {""}) == 2


def test_ground_pose_gives_gravity_and_height(frame):
    ground_pose = Pose(position=np.array([3.0, 0, 1.2])) @ BODY_IN_OPTICAL.inverse()
    camera = frame.with_ground(ground_pose).camera
    assert camera.gravity == pytest.approx((0, 1, 0))
    assert camera.height_above_ground == pytest.approx(1.2)


def test_each_phrase_is_parsed_once(detector, frame, monkeypatch):
    parsed_texts = []
    parse_phrase = edge_model.EdgeModel.parse_phrase

    def record_call(model, text):
        parsed_texts.append(text)
        return parse_phrase(model, text)

    monkeypatch.setattr(edge_model.EdgeModel, "parse_phrase", record_call)
    phrases = ["bench behind the nearest motorcycle", "leftmost motorcycle"]
    output = Pipeline(detector).process_frame(frame, Query(phrases=phrases))
    assert [text for text in parsed_texts if text in phrases] == phrases
    assert parsed_texts.count("nearest motorcycle") <= 1
    assert {each.prompt for each in output.detections} == {0, 1}
