"""Measures the cost of ROS: the idle node's CPU load, and the latency added to a query."""

from time import perf_counter

import numpy as np
import psutil
from la3d_ros.msg import Query, Result

import la3d
from la3d.bench.inputs import create_benchmark_image
from la3d_ros.tools.harness import run_node_process

PHRASE = "nearest motorcycle"
QUERY_COUNT = 60
IDLE_DURATION_S = 10


def main() -> None:
    """Print both figures. The image is constant, so that encoder timing noise hides nothing."""
    sample = create_benchmark_image(0, 1280, 720)
    detector = la3d.Detector.load()
    ros_latencies_s = []
    library_latencies_s = []
    with run_node_process() as harness:
        harness.start_camera([sample.image], sample.camera, 30)
        harness.spin_for(2)
        process = psutil.Process(harness.process.pid)
        process.cpu_percent()
        harness.spin_for(IDLE_DURATION_S)
        print(f"Idle under 1280x720 at 30 Hz: {process.cpu_percent():.1f}% of a core")
        for _ in range(QUERY_COUNT):
            start_time_s = perf_counter()
            result = harness.send_query("la3d/query", Query(phrases=[PHRASE]))
            ros_latencies_s.append(perf_counter() - start_time_s)
            assert result.status == Result.OK, result.message
            harness.spin_for(0.1)
            start_time_s = perf_counter()
            detector.detect(sample.image, sample.camera, PHRASE)
            library_latencies_s.append(perf_counter() - start_time_s)
            harness.spin_for(0.1)
    ros_ms = 1000 * np.median(ros_latencies_s)
    library_ms = 1000 * np.median(library_latencies_s)
    print(f"A repeated query: {ros_ms:.1f} ms over ROS, and {library_ms:.1f} ms in the library")


if __name__ == "__main__":
    main()
