"""The frozen hub encoders, in PyTorch and in ONNX Runtime."""
