"""Fused forward and backward passes. Each device's compiler is imported on first use."""
