"""Converts between ROS messages and the library's types. It does not import ROS."""
