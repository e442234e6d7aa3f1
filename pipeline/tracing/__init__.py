"""Running a function of tensors as one graph in ONNX Runtime. `traced.Traced` is the way in."""
