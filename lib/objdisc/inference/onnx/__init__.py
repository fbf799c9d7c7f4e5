"""ONNX export of a detector. It needs the `onnx` extra."""
