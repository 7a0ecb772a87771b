"""Evaluation metrics. Accuracies and text metrics range from 0 to 100.

Metric libraries are imported lazily: importing all of them takes over a second, and a run uses only a few.
"""
