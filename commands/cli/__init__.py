"""Command-line parsing, config loading and terminal output."""
