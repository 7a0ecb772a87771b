"""Baseline implementations. The defaults follow each library's documentation; cases.py has the tuned options."""
