"""A faster step for decoding on a CPU: the one forward pass, traced by `torch.onnx` and run by ONNX Runtime."""
