"""DataModules, which read, split and batch corpora."""
