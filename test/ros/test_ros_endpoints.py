"""The action, the continuous query, the lifecycle and model failures."""

import gc
import itertools
import re
import time
import weakref
from dataclasses import fields
from pathlib import Path
from threading import Event

import numpy as np
import pytest
import torch
from action_msgs.msg import GoalStatus
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from la3d_ros.action import Locate
from la3d_ros.msg import Query, Result
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState, GetState
from sensor_msgs.msg import Image
from std_msgs.msg import String
from vision_msgs.msg import Detection2DArray, Detection3DArray, Point2D
from visualization_msgs.msg import MarkerArray

from la3d.data.readers.registry import read_annotations
from la3d.geometry.iou import compute_iou_2d
from la3d.io.images import read_image
from la3d.models.edge.encoders import pretrained
from la3d.postprocessing.detections import create_detection
from la3d.ros_conversions.detections import bounding_box_to_corners
from la3d.utils.cancellation import raise_if_cancelled
from la3d_ros.parameters import Parameters
from la3d_ros.tools.harness import create_camera_info
from support.ros_harness import (
    MOTORCYCLE_TEXT,
    QUERY_TOPIC,
    TEXT_TOPIC,
    call_service,
    create_action_client,
    create_header,
    create_rgb_message,
    get_labels,
    publish_frame,
    run_node_thread,
    set_parameters,
    wait_for_future,
)

TWO_PHRASE_QUERY = Query(phrases=["motorcycle", "bench"])


@pytest.fixture(scope="module")
def harness(detector, demo_scene):
    with run_node_thread(detector, max_frame_age=0) as harness:
        harness.action_client = create_action_client(harness)
        publish_frame(harness, create_rgb_message(demo_scene.image), demo_scene.camera)
        yield harness


@pytest.fixture
def decoding_gate(harness, monkeypatch):
    """An event that blocks the worker thread after the first detection, until it is set."""
    decoding_gate = Event()
    detections = []

    def wait_and_create_detection(*arguments):
        if detections:
            assert decoding_gate.wait(60)
        detections.append(create_detection(*arguments))
        return detections[-1]

    monkeypatch.setattr("la3d.detector.create_detection", wait_and_create_detection)
    yield decoding_gate
    decoding_gate.set()


def send_goal(harness, feedback=None, **goal):
    on_feedback = None if feedback is None else lambda message: feedback.append(message.feedback)
    return wait_for_future(
        harness, harness.action_client.send_goal_async(Locate.Goal(**goal), on_feedback)
    )


def wait_for_result(harness, goal):
    response = wait_for_future(harness, goal.get_result_async())
    return response.status, response.result.result


def change_state(harness, label):
    request = ChangeState.Request(transition=Transition(label=label))
    return call_service(harness, ChangeState, "la3d/change_state", request).success


def test_action_streams_feedback_and_sorts_the_result(harness, decoding_gate):
    feedback = []
    goal = send_goal(harness, feedback, query=TWO_PHRASE_QUERY)
    harness.wait_until(lambda: feedback)
    assert len(feedback) == 1
    decoding_gate.set()
    status, result = wait_for_result(harness, goal)
    assert status == GoalStatus.STATUS_SUCCEEDED and get_labels(result)[0] == "motorcycle"
    harness.wait_until(lambda: len(feedback) == len(result.detections) > 1)
    assert all(item.detection in result.detections for item in feedback)


def test_cancellation_stops_running_and_waiting_goals(harness, decoding_gate):
    feedback = []
    running = send_goal(harness, feedback, query=TWO_PHRASE_QUERY)
    waiting = send_goal(harness, query=TWO_PHRASE_QUERY)
    harness.wait_until(lambda: feedback)
    for goal in (waiting, running):
        wait_for_future(harness, goal.cancel_goal_async())
        if goal is running:
            decoding_gate.set()
        status, result = wait_for_result(harness, goal)
        assert (status, result.status) == (GoalStatus.STATUS_CANCELED, Result.CANCELLED)
        assert not result.detections and len(feedback) == 1


def test_cancellation_stops_before_the_next_encoder_call(harness, demo_scene, monkeypatch):
    released = Event()
    calls = []
    normalize_images = pretrained.normalize_images

    def block_encoder(*arguments):
        calls.append(arguments)
        assert released.wait(60)
        return normalize_images(*arguments)

    monkeypatch.setattr(pretrained, "normalize_images", block_encoder)
    pixels = [Point2D(x=20.0 * index, y=200.0) for index in range(30)]
    image = create_rgb_message(demo_scene.image[::-1])
    goal = send_goal(harness, query=Query(pixels=pixels), image=image)
    harness.wait_until(lambda: calls)
    wait_for_future(harness, goal.cancel_goal_async())
    released.set()
    assert wait_for_result(harness, goal)[1].status == Result.CANCELLED
    assert len(calls) == 1


def test_goal_image_replaces_the_camera_image(harness, demo_scene):
    image = create_rgb_message(demo_scene.image[:, ::-1], create_header("other"))
    _, result = wait_for_result(
        harness,
        send_goal(
            harness,
            query=TWO_PHRASE_QUERY,
            image=image,
            camera_info=create_camera_info(demo_scene.camera),
        ),
    )
    assert result.header == image.header and "motorcycle" in get_labels(result)
    _, result = wait_for_result(harness, send_goal(harness, query=TWO_PHRASE_QUERY, image=image))
    assert result.status == Result.BAD_CAMERA and "different cameras" in result.message
    image.data = image.data[:1000]
    status, result = wait_for_result(
        harness, send_goal(harness, query=TWO_PHRASE_QUERY, image=image)
    )
    assert (status, result.status) == (GoalStatus.STATUS_ABORTED, Result.BAD_CAMERA)


def test_destroyed_action_client_does_not_affect_the_node(harness, decoding_gate):
    second_client = create_action_client(harness)
    wait_for_future(
        harness,
        second_client.send_goal_async(
            Locate.Goal(query=Query(id="gone", phrases=TWO_PHRASE_QUERY.phrases))
        ),
    )
    second_client.destroy()
    decoding_gate.set()
    harness.wait_until(
        lambda: any(result.query.id == "gone" for result in harness.received["la3d/result"])
    )
    assert harness.send_query(TEXT_TOPIC, MOTORCYCLE_TEXT).detections


@pytest.mark.parametrize("error", [RuntimeError("broken"), torch.OutOfMemoryError("no memory")])
def test_model_exception_fails_only_its_query(harness, detector, monkeypatch, error):
    call_indices = itertools.count()
    compute_logits = detector.model.compute_logits

    def compute_logits_or_raise(*arguments):
        if next(call_indices) == 14:
            raise error
        return compute_logits(*arguments)

    monkeypatch.setattr(detector.model, "compute_logits", compute_logits_or_raise)
    failed = harness.send_query(QUERY_TOPIC, TWO_PHRASE_QUERY)
    assert (failed.status, failed.detections) == (Result.FAILED, [])
    assert str(error) in failed.message
    assert len(harness.send_query(QUERY_TOPIC, TWO_PHRASE_QUERY).detections) > 1


def test_continuous_query_keeps_ids_and_yields_to_single_queries(harness, demo_scene):
    arrays = harness.subscribe(Detection3DArray, "la3d/watch/detections")
    markers = harness.subscribe(MarkerArray, "la3d/markers")
    continuous_markers = harness.subscribe(MarkerArray, "la3d/watch/markers")
    image_publisher = harness.get_publisher(Image, "image")
    camera_timer = harness.node.create_timer(
        0.1, lambda: image_publisher.publish(create_rgb_message(demo_scene.image))
    )
    rejected = harness.send_query("la3d/watch", String(data="cup between the benches"))
    assert rejected.status == Result.INVALID_QUERY
    harness.publish_and_wait("la3d/watch", String(data="nearest motorcycle"))
    harness.wait_until(lambda: len(arrays) >= 2)
    markers.clear()
    assert get_labels(harness.send_query(TEXT_TOPIC, String(data="bench")))[0] == "bench"
    count = len(arrays)
    harness.wait_until(lambda: len(arrays) > count + 1)
    assert len({item.detections[0].id for item in arrays} - {""}) == 1 == len(markers)
    assert len({item.header.stamp.sec for item in arrays}) == len(arrays)
    harness.publish_and_wait("la3d/watch", String())
    harness.wait_until(lambda: len(continuous_markers[-1].markers) == 1)
    camera_timer.cancel()


def test_tracked_cars_keep_their_ids(detector, shared_data):
    clip = read_annotations(shared_data / "kitti_clip/annotations.json")
    predicted_ids = {}
    match_count = 0
    switch_count = 0
    with run_node_thread(detector, max_frame_age=0) as harness:
        arrays = harness.subscribe(Detection2DArray, "la3d/watch/detections_2d")
        harness.publish_and_wait("camera_info", create_camera_info(clip.images[0].camera))
        harness.publish_and_wait("la3d/watch", String(data="car"))
        for index, annotated_image in enumerate(clip.images):
            image = create_rgb_message(read_image(annotated_image.path))
            image.header.stamp.sec, image.header.stamp.nanosec = divmod(10**8 * (index + 1), 10**9)
            harness.publish_and_wait("image", image)
            harness.wait_until(lambda: arrays)
            detections = arrays.pop().detections
            for label in annotated_image.labels:
                ious = compute_iou_2d(
                    label.get_box_2d("tight")[None],
                    np.array([bounding_box_to_corners(detection.bbox) for detection in detections]),
                )
                if ious.max() > 0.5 and "track_id" in label.record:
                    track_id = label.record["track_id"]
                    predicted_id = detections[ious.argmax()].id
                    match_count += 1
                    switch_count += predicted_ids.get(track_id, predicted_id) != predicted_id
                    predicted_ids[track_id] = predicted_id
    print(f"{switch_count} switches in {match_count} matched boxes")
    assert match_count >= 150 and switch_count <= match_count / 20


def test_lifecycle_transitions_and_diagnostics(smoke_model, demo_scene):
    with run_node_thread(None, model=str(smoke_model), max_frame_age=0) as harness:

        def wait_for_diagnostic(message):
            harness.wait_until(lambda: reports and message in reports[-1].status[0].message)
            return reports[-1].status[0]

        reports = harness.subscribe(DiagnosticArray, "/diagnostics")
        response = call_service(harness, GetState, "la3d/get_state", GetState.Request())
        assert response.current_state.label == "active"
        assert (
            wait_for_diagnostic(f"waiting for {harness.namespace}/image").level
            == DiagnosticStatus.WARN
        )
        publish_frame(harness, create_rgb_message(demo_scene.image), demo_scene.camera)
        assert harness.send_query(TEXT_TOPIC, MOTORCYCLE_TEXT).status in (
            Result.OK,
            Result.TRUNCATED,
        )
        values = {item.key: item.value for item in wait_for_diagnostic("ready").values}
        assert float(values["memory (MB)"]) > 0 and values["queue"] in ("0", "1")
        model = weakref.ref(harness.detector_node._detector.model)
        assert (
            change_state(harness, "deactivate")
            and "not active" in harness.send_query(TEXT_TOPIC, MOTORCYCLE_TEXT).message
        )
        assert change_state(harness, "cleanup") and gc.collect() >= 0 and model() is None
        assert set_parameters(harness, model="nothing") and not change_state(harness, "configure")
        assert (
            set_parameters(harness, model=str(smoke_model))
            and change_state(harness, "configure")
            and change_state(harness, "activate")
        )
        harness.spin_for(0.5)
        header = publish_frame(harness, create_rgb_message(demo_scene.image), demo_scene.camera)
        result = harness.send_query(QUERY_TOPIC, Query(pixels=[Point2D(x=300.0, y=200.0)]))
        assert (result.status, result.header, len(result.detections)) == (Result.OK, header, 1)


def test_deactivation_gives_each_pending_goal_one_result(detector, demo_scene, monkeypatch):
    started = Event()

    def wait_for_cancellation(*_):
        started.set()
        for _ in range(6000):
            raise_if_cancelled()
            time.sleep(0.01)

    with run_node_thread(detector, max_frame_age=0) as harness:
        harness.action_client = create_action_client(harness)
        publish_frame(harness, create_rgb_message(demo_scene.image), demo_scene.camera)
        monkeypatch.setattr(detector.model, "encode_image", wait_for_cancellation)
        goals = [send_goal(harness, query=Query(id=name, phrases=["cup"])) for name in "abc"]
        harness.wait_until(
            lambda: started.is_set() and harness.detector_node._dispatcher.pending_count == 3
        )
        assert change_state(harness, "deactivate")
        for goal in goals:
            status, result = wait_for_result(harness, goal)
            assert (status, result.status) == (GoalStatus.STATUS_ABORTED, Result.CANCELLED)
        harness.wait_until(
            lambda: "not active" in harness.send_query(TEXT_TOPIC, MOTORCYCLE_TEXT).message
        )
        harness.spin_for(0.2)
        query_ids = [result.query.id for result in harness.received["la3d/result"]]
        assert list(filter(None, query_ids)) == ["a", "b", "c"]


def test_docs_list_every_topic_action_and_parameter(harness):
    reference = (Path(__file__).parents[2] / "docs/ros.md").read_text()
    node = harness.detector_node
    topics = {item.topic_name for item in (*node.publishers, *node.subscriptions)}
    names = {topic.replace(f"{harness.namespace}/la3d", "~") for topic in topics}
    names = {name for name in names if name[0] == "~" and "menu" not in name}
    names |= {"~/locate", "~/menu"}
    assert set(re.findall(r"`(~/[\w/]+)`", reference)) == names - {"~/transition_event"}
    assert all(f"| `{field.name}` |" in reference for field in fields(Parameters))
