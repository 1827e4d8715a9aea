"""The suites that time Steppe beside ONNX Runtime and PyTorch on model folders, and check its answers."""
