# What to locate: any mix of phrases, clicks and 2D boxes. Each query gets exactly one Result.

# Chosen by the client, and returned in the Result.
string id

# Each names one category or object, and is not split at commas.
string[] phrases

# Clicks, in the pixels of the subscribed image.
vision_msgs/Point2D[] pixels

# 2D boxes to lift, in the same pixels.
vision_msgs/BoundingBox2D[] boxes

# None, or one for each box. The model predicts a name that is missing or empty.
string[] box_names

# The stamp of the image to use. Zero selects the newest.
builtin_interfaces/Time stamp
