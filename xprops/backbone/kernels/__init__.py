"""Optimized implementations of single operations. Each is tested against a PyTorch reference."""
