# The result of one query.

uint8 OK=0             # no detections means that none was detected, not free space
uint8 TRUNCATED=1      # decoding hit its limit or repeated itself; objects may be missing
uint8 CANCELLED=2
uint8 INVALID_QUERY=3
uint8 NO_FRAME=4       # no image yet, none that is recent, or none with the query's stamp
uint8 BAD_CAMERA=5     # the image or its calibration cannot be used
uint8 BUSY=6           # the queue is full
uint8 FAILED=7

# The image's header. Empty if the query was rejected before its image was converted.
std_msgs/Header header

Query query
uint8 status

# The cause, for any status but OK. With OK, a transform that was missing, if any.
string message

# How each phrase was interpreted.
string[] readings

# The next four arrays are parallel, nearest first.
vision_msgs/Detection3D[] detections
vision_msgs/Detection2D[] detections_2d

# Whether a depth image informed the distance. If not, it is estimated from the color image.
bool[] measured

# The prompt of each detection: an index into the query's phrases, then its pixels, then its boxes.
uint32[] prompts

# Seconds spent waiting for earlier queries, and processing this one.
float64 queue_time
float64 run_time
