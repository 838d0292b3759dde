<!-- A RealSense with aligned depth, and the detector, whose arguments it takes too. -->
<launch>
  <arg name="namespace" default="" description="For the camera and the detector"/>
  <arg name="camera_name" default="camera" description="The prefix of its frame ids"/>
  <arg name="serial_no" default="" description="Which RealSense, if there are several"/>

  <node pkg="realsense2_camera" exec="realsense2_camera_node" name="camera"
        namespace="$(var namespace)" output="screen">
    <param name="camera_name" value="$(var camera_name)" type="str"/>
    <param name="serial_no" value="$(var serial_no)" type="str"/>
    <param name="enable_sync" value="true"/>
    <param name="align_depth.enable" value="true"/>
    <!-- Unlike rs_launch.py, the node enables these unused streams by default. -->
    <param name="enable_infra" value="false"/>
    <param name="enable_infra1" value="false"/>
    <param name="enable_infra2" value="false"/>
    <param name="enable_gyro" value="false"/>
    <param name="enable_accel" value="false"/>
    <param name="enable_motion" value="false"/>
  </node>
  <include file="$(find-pkg-share la3d_ros)/launch/detector.launch.xml">
    <arg name="image" value="camera/color/image_raw"/>
    <arg name="depth" value="camera/aligned_depth_to_color/image_raw"/>
  </include>
</launch>
