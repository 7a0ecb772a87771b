"""The per-user cache of corpora, token counts and keywords."""
