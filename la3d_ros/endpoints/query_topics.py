"""The topics on which single queries arrive."""

from collections.abc import Callable
from functools import partial

from geometry_msgs.msg import Point, PointStamped
from la3d_ros.msg import Query
from rclpy.node import Node
from rclpy.subscription import SubscriptionEventCallbacks
from std_msgs.msg import String
from vision_msgs.msg import Detection2DArray, Point2D

from la3d.core.query import MAX_PHRASE_LENGTH, split_phrases
from la3d.errors import InvalidQueryError
from la3d_ros.conversions import create_box_query_message
from la3d_ros.processing.clicks import Click
from la3d_ros.processing.dispatcher import QueryDispatcher
from la3d_ros.processing.publishers import BURST_QOS, DetectionPublishers
from la3d_ros.rviz.image_cloud import ImageCloudPublisher

CLICK_TOPIC = "~/query/click"


def parse_text_or_reject(dispatcher: QueryDispatcher, text: str) -> Query | None:
    """Split `text` into a query's phrases. If that fails, publish a Result and return None."""
    try:
        return Query(phrases=split_phrases(text))
    except InvalidQueryError as error:
        dispatcher.reject_query(Query(phrases=[text[:MAX_PHRASE_LENGTH]]), error)
        return None


class QueryTopics:
    """Submits each message of the query topics, on the executor thread. It has no state."""

    def __init__(
        self,
        node: Node,
        dispatcher: QueryDispatcher,
        image_cloud: ImageCloudPublisher,
        image_topic: str,
        single_publishers: DetectionPublishers,
        continuous_publishers: DetectionPublishers,
    ) -> None:
        """rqt_image_view publishes clicks beside `image_topic` and each annotated image."""
        self._dispatcher = dispatcher
        self._image_cloud = image_cloud
        on_single_click = partial(self._submit_annotated_pixel, single_publishers)
        on_continuous_click = partial(self._submit_annotated_pixel, continuous_publishers)
        subscriptions: list[tuple[type, str, Callable[..., None]]] = [
            (String, "~/query/text", self._submit_text),
            (Point, "~/query/pixel", self._submit_pixel),
            (Point, f"{image_topic}_mouse_left", self._submit_pixel),
            (Point, f"{image_topic}/compressed_mouse_left", self._submit_pixel),
            (Point, "~/annotated_mouse_left", on_single_click),
            (Point, "~/watch/annotated_mouse_left", on_continuous_click),
            (PointStamped, CLICK_TOPIC, self._submit_click),
            (Detection2DArray, "~/query/boxes", self._submit_boxes),
            (Query, "~/query", self._submit_query),
        ]
        for message_type, topic, callback in subscriptions:
            # The executor polls each QoS event handler in each cycle, and rqt's QoS always matches.
            events = SubscriptionEventCallbacks(use_default_callbacks="mouse_left" not in topic)
            node.create_subscription(
                message_type, topic, callback, BURST_QOS, event_callbacks=events
            )

    def _submit_query(self, query: Query) -> None:
        self._dispatcher.submit_query(query)

    def _submit_text(self, text: String) -> None:
        if query := parse_text_or_reject(self._dispatcher, text.data):
            self._dispatcher.submit_query(query)

    def _submit_pixel(self, pixel: Point) -> None:
        self._dispatcher.submit_query(Query(pixels=[Point2D(x=pixel.x, y=pixel.y)]))

    def _submit_annotated_pixel(self, publishers: DetectionPublishers, pixel: Point) -> None:
        query = Query(pixels=[Point2D(x=pixel.x, y=pixel.y)])
        self._dispatcher.submit_query(query, frame_messages=publishers.annotated_frame)

    def _submit_click(self, point: PointStamped) -> None:
        click = Click(point, self._image_cloud.displayed_frames)
        self._dispatcher.submit_query(Query(), click=click)

    def _submit_boxes(self, boxes: Detection2DArray) -> None:
        query = create_box_query_message(boxes)
        self._dispatcher.submit_query(query, source_boxes=tuple(boxes.detections))
