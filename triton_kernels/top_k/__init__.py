"""The kernels that find the k most probable classes."""
