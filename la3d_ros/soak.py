"""A soak test: a 30 Hz camera and several clients for a long time, then a burst of queries."""

from collections import Counter
from time import monotonic

import numpy as np
import psutil
import typer
from la3d_ros.action import Locate
from la3d_ros.msg import Query, Result
from rclpy.action import ActionClient
from std_msgs.msg import String
from vision_msgs.msg import BoundingBox2D, Point2D, Pose2D

from la3d.bench.inputs import create_benchmark_image
from la3d_ros.tools.harness import RESULT_TOPIC, NodeHarness, run_node_process

PHRASES = ("motorcycle", "nearest cup", "person, cat", "red motorcycle", "saucer", "not a dog")
CLIENT_COUNT = 3
BURST_QUERY_COUNT = 1000
IMAGE_COUNT = 37
CAMERA_RATE_HZ = 30
MAX_MEMORY_GROWTH_FRACTION = 0.03


def _create_random_query(index: int, rng: np.random.Generator) -> Query:
    query = Query(id=str(index))
    pixel = Point2D(x=rng.uniform(0, 660), y=rng.uniform(0, 480))
    match rng.integers(4):
        case 0:
            query.pixels = [pixel]
        case 1:
            size_x, size_y = rng.uniform(10, 300, 2).tolist()
            center = Pose2D(position=pixel)
            query.boxes = [BoundingBox2D(center=center, size_x=size_x, size_y=size_y)]
        case 2:
            query.phrases = [f"thing number {index}"]
        case _:
            query.phrases = str(rng.choice(PHRASES)).split(", ")
    return query


class _LoadGenerator:
    """Sends random queries from CLIENT_COUNT nodes, and counts their Results."""

    def __init__(self, harness: NodeHarness) -> None:
        self.sent_count = 0
        self.result_counts: Counter[str] = Counter()
        self.status_counts: Counter[int] = Counter()
        self._harness = harness
        self._rng = np.random.default_rng(0)
        nodes = [harness.create_node(f"user_{index}") for index in range(CLIENT_COUNT)]
        self._publishers = [
            node.create_publisher(Query, "la3d/query", BURST_QUERY_COUNT) for node in nodes
        ]
        self._action_clients = [ActionClient(node, Locate, "la3d/locate") for node in nodes]
        harness.wait_until(lambda: all(client.server_is_ready() for client in self._action_clients))
        harness.spin_for(1)

    def send_queries(self, query_count: int, use_actions: bool) -> None:
        """Send queries, half of them as goals if `use_actions`, and wait for their Results."""
        for client_index in np.arange(query_count) % CLIENT_COUNT:
            query = _create_random_query(self.sent_count, self._rng)
            self.sent_count += 1
            if use_actions and self._rng.random() < 0.5:
                self._action_clients[client_index].send_goal_async(Locate.Goal(query=query))
            else:
                self._publishers[client_index].publish(query)
        self._harness.wait_until(lambda: self.collect_results() >= self.sent_count)

    def collect_results(self) -> int:
        """Count the new Results, and return the number of queries that have one."""
        results: list[Result] = self._harness.received[RESULT_TOPIC]
        self.result_counts.update(result.query.id for result in results)
        self.status_counts.update(result.status for result in results)
        results.clear()
        return len(self.result_counts)


def main(minutes: float = 30) -> None:
    """Fail unless each query gets exactly one Result, none is FAILED, and memory is stable."""
    samples = [create_benchmark_image(index) for index in range(IMAGE_COUNT)]
    memory_mb = []
    with run_node_process("--log-level", "error") as harness:
        images = [sample.image for sample in samples]
        harness.start_camera(images, samples[0].camera, CAMERA_RATE_HZ)
        harness.publish_and_wait("la3d/watch", String(data="person"))
        load = _LoadGenerator(harness)
        end_time_s = monotonic() + 60 * minutes
        while monotonic() < end_time_s:
            load.send_queries(CLIENT_COUNT, use_actions=True)
            harness.spin_for(0.2)
            memory_mb.append(psutil.Process(harness.process.pid).memory_info().rss / 1e6)
        load.send_queries(BURST_QUERY_COUNT, use_actions=False)
        harness.spin_for(2)
        load.collect_results()

    medians_mb = [float(np.median(segment)) for segment in np.array_split(memory_mb, 5)]
    single_result_count = sum(count == 1 for count in load.result_counts.values())
    print(
        f"{single_result_count} of {load.sent_count} queries got exactly one Result; "
        f"by status: {dict(load.status_counts)}"
    )
    print("Megabytes in each fifth of the run:", *(f"{median:.0f}" for median in medians_mb))
    is_memory_stable = medians_mb[-1] < (1 + MAX_MEMORY_GROWTH_FRACTION) * medians_mb[1]
    has_failure = single_result_count < load.sent_count or Result.FAILED in load.status_counts
    raise typer.Exit(has_failure or not is_memory_stable)


if __name__ == "__main__":
    typer.run(main)
