cmake_minimum_required(VERSION 3.16)
project(la3d_ros)

find_package(ament_cmake REQUIRED)
find_package(ament_cmake_python REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(builtin_interfaces REQUIRED)
find_package(sensor_msgs REQUIRED)
find_package(std_msgs REQUIRED)
find_package(vision_msgs REQUIRED)

rosidl_generate_interfaces(${PROJECT_NAME}
  action/Locate.action
  msg/Query.msg
  msg/Result.msg
  DEPENDENCIES builtin_interfaces sensor_msgs std_msgs vision_msgs
)

# rosidl exports NumPy's headers, which CMake rejects when they are in the checkout's own .venv.
if(TARGET ${PROJECT_NAME}__rosidl_generator_py)
  set_property(TARGET ${PROJECT_NAME}__rosidl_generator_py PROPERTY INTERFACE_INCLUDE_DIRECTORIES)
endif()

# rosidl installs la3d_ros/__init__.py, so our modules go in beside it as plain files. The source
# directory has no __init__.py, which also keeps it from shadowing the installed package.
install(DIRECTORY la3d_ros model/la3d
  DESTINATION ${PYTHON_INSTALL_DIR}
  PATTERN __pycache__ EXCLUDE
)
install(PROGRAMS scripts/approach scripts/console scripts/detector DESTINATION lib/${PROJECT_NAME})
install(PROGRAMS scripts/la3d DESTINATION bin)
install(DIRECTORY config launch DESTINATION share/${PROJECT_NAME})

ament_export_dependencies(rosidl_default_runtime)
ament_package()
