<!-- A USB webcam through usb_cam, and the detector, whose arguments it takes too. -->
<launch>
  <arg name="calibration" description="The path of its YAML file from camera_calibration"/>
  <arg name="video_device" default="/dev/video0" description="The webcam"/>
  <arg name="width" default="640" description="As it was calibrated"/>
  <arg name="height" default="480" description="As it was calibrated"/>
  <arg name="frame_id" default="webcam_optical" description="Its optical frame"/>
  <arg name="brightness" default="-1" description="0 to 255, or -1 to keep the camera's setting"/>
  <arg name="params_file" default="$(find-pkg-share la3d_ros)/config/webcam.yaml"
       description="The detector's parameters; the default allows for usb_cam's stamp lag"/>
  <arg name="namespace" default="" description="For the camera and the detector"/>

  <node pkg="usb_cam" exec="usb_cam_node_exe" name="webcam" namespace="$(var namespace)"
        output="screen">
    <param name="video_device" value="$(var video_device)" type="str"/>
    <param name="camera_info_url" value="file://$(var calibration)" type="str"/>
    <param name="image_width" value="$(var width)" type="int"/>
    <param name="image_height" value="$(var height)" type="int"/>
    <param name="frame_id" value="$(var frame_id)" type="str"/>
    <!-- usb_cam's own default overwrites the camera's brightness with 50. -->
    <param name="brightness" value="$(var brightness)" type="int"/>
  </node>
  <include file="$(find-pkg-share la3d_ros)/launch/detector.launch.xml">
    <arg name="image" value="image_raw"/>
  </include>
</launch>
