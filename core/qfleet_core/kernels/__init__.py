"""What makes a CPU fast: Numba kernels, and captured graphs of torch's."""
