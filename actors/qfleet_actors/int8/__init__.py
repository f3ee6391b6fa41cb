"""Any network in 8-bit integers: a trace of its kernels, with the heavy ones on ONNX Runtime."""
