<!-- Plays a bag in a loop to the detector, whose arguments it takes too. -->
<launch>
  <arg name="bag" description="The bag's directory"/>
  <arg name="image" description="Its image topic"/>
  <arg name="rate" default="1.0" description="The playback rate"/>

  <executable cmd="ros2 bag play $(var bag) --clock --loop --rate $(var rate)" output="screen"/>
  <include file="$(find-pkg-share la3d_ros)/launch/detector.launch.xml">
    <arg name="use_sim_time" value="true"/>
  </include>
</launch>
