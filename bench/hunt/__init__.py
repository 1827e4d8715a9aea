"""The hunt: short random programs at production sizes, in Steppe, ONNX Runtime and PyTorch."""
