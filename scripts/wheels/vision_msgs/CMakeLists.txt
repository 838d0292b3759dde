cmake_minimum_required(VERSION 3.16)
project(vision_msgs)

find_package(ament_cmake REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(std_msgs REQUIRED)

# The library has the definitions, since it writes bags without ROS.
get_filename_component(directory ../../../model/la3d/ros_conversions/vision_msgs ABSOLUTE)
file(GLOB messages RELATIVE ${directory} ${directory}/msg/*.msg)
list(TRANSFORM messages PREPEND "${directory}:")
rosidl_generate_interfaces(${PROJECT_NAME} ${messages} DEPENDENCIES geometry_msgs std_msgs)

ament_export_dependencies(rosidl_default_runtime)
ament_package()
