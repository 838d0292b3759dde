"""The `~/locate` action."""

import concurrent.futures
from dataclasses import replace
from functools import partial
from typing import Any

from la3d_ros.action import Locate
from la3d_ros.msg import Result
from rclpy.action import ActionServer, CancelResponse
from rclpy.action.server import ServerGoalHandle
from rclpy.node import Node
from rclpy.qos import QoSProfile
from rclpy.task import Future
from std_msgs.msg import Header

from la3d.core.detection import Detection
from la3d.ros_conversions.detections import create_detection_messages
from la3d_ros.camera.frame_messages import FrameMessages
from la3d_ros.camera.subscriber import CameraSubscriber
from la3d_ros.conversions import create_message
from la3d_ros.parameters import Parameters
from la3d_ros.processing.dispatcher import QueryDispatcher
from la3d_ros.processing.request import SUCCESS_STATUSES, QueryHandle

FEEDBACK_QOS = QoSProfile(depth=300)
RESULT_TIMEOUT_S = 10  # a goal may hold an image, and some ROS releases default to 15 minutes
CANCELLATION_REASON = "the client cancelled it"


def _publish_feedback(goal_handle: ServerGoalHandle, header: Header, detection: Detection) -> None:
    detection_3d, detection_2d = create_detection_messages(create_message, detection, header)
    feedback = Locate.Feedback(
        detection=detection_3d,
        detection_2d=detection_2d,
        measured=detection.measured,
        prompt=detection.prompt,
    )
    goal_handle.publish_feedback(feedback)


class LocateServer:
    """Accepts every goal, so that a rejection also arrives as a Result with its cause.

    The executor thread owns it. The worker thread publishes feedback and completes futures.
    """

    def __init__(self, node: Node, dispatcher: QueryDispatcher, camera: CameraSubscriber) -> None:
        self._node = node
        self._dispatcher = dispatcher
        self._camera = camera
        self._handles_by_goal_id: dict[bytes, QueryHandle] = {}
        self._server = ActionServer(
            node,
            Locate,
            "~/locate",
            self._execute_goal,
            cancel_callback=self._cancel_goal,
            feedback_pub_qos_profile=FEEDBACK_QOS,
            result_timeout=RESULT_TIMEOUT_S,
        )

    async def _execute_goal(self, goal_handle: ServerGoalHandle) -> Any:
        request = self._dispatcher.create_request(goal_handle.request.query)
        frame_messages = self._get_goal_frame(goal_handle.request, request.parameters)
        handle = self._dispatcher.submit_request(
            replace(request, frame_messages=frame_messages),
            on_feedback=partial(_publish_feedback, goal_handle),
        )
        if goal_handle.is_cancel_requested:
            self._dispatcher.cancel_request(handle, CANCELLATION_REASON)
        goal_id = bytes(goal_handle.goal_id.uuid)
        self._handles_by_goal_id[goal_id] = handle
        result = await self._wrap_future(handle.future)
        del self._handles_by_goal_id[goal_id]

        if result.status in SUCCESS_STATUSES:
            goal_handle.succeed()
        elif goal_handle.is_cancel_requested:
            goal_handle.canceled()
        else:
            goal_handle.abort()
        return Locate.Result(result=result)

    def _cancel_goal(self, goal_handle: ServerGoalHandle) -> CancelResponse:
        if handle := self._handles_by_goal_id.get(bytes(goal_handle.goal_id.uuid)):
            self._dispatcher.cancel_request(handle, CANCELLATION_REASON)
        return CancelResponse.ACCEPT

    def _get_goal_frame(self, goal: Any, parameters: Parameters) -> FrameMessages | None:
        """Return the goal's own image with its calibration, or None if it has no image."""
        image = goal.image
        info = goal.camera_info
        if not (image.width or image.height or len(image.data)):
            return None
        if not (info.width or info.height or any(info.k)):
            return self._camera.attach_calibration(image, parameters)
        return FrameMessages(image, info, replace(parameters.camera_options, frame_id=""))

    def _wrap_future(self, future: concurrent.futures.Future[Result]) -> Future:
        """Return a future that a coroutine of the executor can await."""
        executor = self._node.executor
        awaitable = Future(executor=executor)

        def copy_result(completed: concurrent.futures.Future[Result]) -> None:
            awaitable.set_result(completed.result())
            executor.wake()

        future.add_done_callback(copy_result)
        return awaitable
