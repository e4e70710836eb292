"""What a detector needs in order to run without sfod: ONNX and TorchScript, or a stock config."""
