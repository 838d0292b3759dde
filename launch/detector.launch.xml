<launch>
  <arg name="image" default="image" description="The camera's image topic"/>
  <arg name="camera_info" default="camera_info"
       description="Its CameraInfo topic; by default, the one beside the image"/>
  <arg name="depth" default="depth" description="Depth images aligned with it, if there are any"/>
  <arg name="ground_frame" default="" description="A frame whose z is the height above the ground"/>
  <arg name="target_frame" default="" description="A frame to publish the boxes in as well"/>
  <arg name="namespace" default="" description="The node's namespace; one for each camera"/>
  <arg name="model" default="edge" description="edge, a checkpoint directory, or its hub name"/>
  <arg name="device" default="auto" description="auto, cpu, cuda or cuda:N"/>
  <arg name="use_sim_time" default="false" description="Follow /clock"/>
  <arg name="rviz" default="false" description="Open RViz too"/>
  <arg name="params_file" default="$(find-pkg-share la3d_ros)/config/detector.yaml"
       description="Parameters, which override the arguments above"/>

  <node pkg="la3d_ros" exec="detector" name="la3d" namespace="$(var namespace)" output="screen">
    <param name="model" value="$(var model)" type="str"/>
    <param name="device" value="$(var device)" type="str"/>
    <param name="ground_frame" value="$(var ground_frame)" type="str"/>
    <param name="target_frame" value="$(var target_frame)" type="str"/>
    <param name="use_sim_time" value="$(var use_sim_time)"/>
    <param from="$(var params_file)"/>
    <remap from="image" to="$(var image)"/>
    <remap from="camera_info" to="$(var camera_info)"/>
    <remap from="depth" to="$(var depth)"/>
  </node>

  <include if="$(var rviz)" file="$(find-pkg-share la3d_ros)/launch/rviz.launch.xml"/>
</launch>
