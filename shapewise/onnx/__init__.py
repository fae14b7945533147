"""ONNX adapter."""
