<launch>
  <arg name="namespace" default="" description="The detector's namespace"/>
  <arg name="fixed_frame" default="$(var namespace)/la3d_view"
       description="By default the detector's own, which needs no other TF"/>
  <arg name="use_sim_time" default="false" description="Follow /clock"/>

  <node pkg="rviz2" exec="rviz2" namespace="$(var namespace)"
        args="-d $(find-pkg-share la3d_ros)/config/la3d.rviz -f $(var fixed_frame)">
    <param name="use_sim_time" value="$(var use_sim_time)"/>
  </node>
</launch>
