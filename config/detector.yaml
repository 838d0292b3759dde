# The defaults; docs/ros.md describes each. The rest are launch arguments.
/**:
  ros__parameters:
    precision: auto
    autostart: true
    threshold: 0.3
    image_state: auto
    transport: auto
    frame_id: ""
    cropped: false
    stereo_frame: auto
    max_frame_age: 2.0
    watch_rate: 10.0
    presets: [person, chair, table, cup, bottle]
    # For a camera that publishes no calibration: fx, fy, cx, cy.
    intrinsics: [0.0, 0.0, 0.0, 0.0]
