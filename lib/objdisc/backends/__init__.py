"""How a module is executed on a device: precision, kernels and batching."""
