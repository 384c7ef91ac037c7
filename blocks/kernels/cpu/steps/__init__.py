"""The CPU kernels of the designs' steps, and their launcher."""
