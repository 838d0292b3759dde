"""Runs a query over a ROS 1 or ROS 2 bag, without a ROS installation."""
