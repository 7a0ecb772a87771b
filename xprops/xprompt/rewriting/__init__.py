"""Rewriting of drafts in the style of an imaginary word, trained without a parallel corpus."""
