"""Writes the small label files that the tests of the readers use."""

import json

import cv2
import numpy as np


def write_file(path, content):
    """Write a string verbatim, or any other `content` as JSON, and return `path`."""
    path.parent.mkdir(exist_ok=True)
    text = content if isinstance(content, str) else json.dumps(content)
    path.write_text(text, "utf-8", newline="")
    return path


def write_blank_image(path, width=64, height=48):
    cv2.imwrite(str(path), np.zeros((height, width, 3), np.uint8))


def write_nuscenes_tables(directory):
    """Write a car at (100, 10) and an ego vehicle at (101, 0), both facing +y."""
    facing_y = [0.5**0.5, 0, 0, 0.5**0.5]
    tables = {
        "category": {"name": "vehicle.car"},
        "instance": {"category_token": "t"},
        "sample": {"token": "s", "scene_token": "drive"},
        "calibrated_sensor": {
            "rotation": [0.5, -0.5, 0.5, -0.5],
            "translation": [2, 0, 1.5],
            "camera_intrinsic": [[50, 0, 32], [0, 50, 24], [0, 0, 1]],
        },
        "ego_pose": {"rotation": facing_y, "translation": [101, 0, 0]},
        "sample_data": {
            "sample_token": "s",
            "ego_pose_token": "t",
            "calibrated_sensor_token": "t",
            "is_key_frame": True,
            "width": 64,
            "height": 48,
            "filename": "a.png",
        },
        "sample_annotation": {
            "sample_token": "s",
            "instance_token": "t",
            "visibility_token": "3",
            "num_lidar_pts": 9,
            "rotation": facing_y,
            "translation": [100, 10, 0.8],
            "size": [1.8, 4.5, 1.6],
        },
    }
    table_directory = directory / "v1.0-mini"
    for name, record in tables.items():
        write_file(table_directory / f"{name}.json", [{"token": "t"} | record])
    return table_directory
