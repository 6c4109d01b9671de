"""The outputs of a classifier: predictions, review directories and ONNX files."""
