# What webcam.launch.xml changes from the defaults in detector.yaml.
/**:
  ros__parameters:
    # The default plus 1 s: usb_cam 0.8.1's stamps lag by a constant of up to that much.
    max_frame_age: 3.0
