"""Kernels. Each Triton kernel stands beside the plain PyTorch function that it must equal."""
