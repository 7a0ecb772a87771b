"""Callbacks: checkpoints, stop signals, resumable evaluation, timing, samples and rule usage."""
