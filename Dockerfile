# For a machine with NVIDIA's driver and container toolkit. torch's wheels bring CUDA itself.
FROM ros:jazzy
SHELL ["/bin/bash", "-c"]
WORKDIR /robot

COPY package.xml src/la3d_ros/
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv \
 && rosdep update --rosdistro jazzy && rosdep install --from-paths src --ignore-src -y \
 && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH HF_HOME=/opt/models
COPY . src/la3d_ros
RUN python3 -m venv --system-site-packages /opt/venv \
 && src/la3d_ros/scripts/constraints > constraints.txt \
 && pip install --no-cache-dir --constraint constraints.txt src/la3d_ros/ \
 && source /opt/ros/jazzy/setup.bash && colcon build && la3d fetch

ENTRYPOINT ["/bin/bash", "-c", "source /robot/install/setup.bash && exec \"$@\"", "--"]
CMD ["ros2", "launch", "la3d_ros", "detector.launch.xml"]
