"""The norm's CPU kernels, and the operators that launch them."""
