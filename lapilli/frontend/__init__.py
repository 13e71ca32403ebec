"""What the ONNX importer and the PyTorch back end share. It is all built of public ops."""
