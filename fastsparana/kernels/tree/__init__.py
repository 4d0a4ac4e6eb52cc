"""The kernels of the tree networks."""
