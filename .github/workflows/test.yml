name: test
on: [push, pull_request]
permissions:
  contents: read

jobs:
  ros:
    runs-on: ubuntu-latest
    container: ros:${{ matrix.distro }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        distro: [humble, jazzy, lyrical]
    defaults:
      run:
        shell: bash
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # CUDA would fill the disk
    steps:
      - uses: actions/checkout@v4
      - name: Install ROS dependencies
        run: |
          apt-get update
          apt-get install -y python3-venv "ros-$ROS_DISTRO-ros2cli-common-extensions"
          rosdep update --rosdistro "$ROS_DISTRO"
          rosdep install --from-paths . --ignore-src -y
      - name: Test
        run: source "/opt/ros/$ROS_DISTRO/setup.bash" && .ci/run
