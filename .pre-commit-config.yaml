# The hooks run the tools that `make test` installs in .venv, so they need no network access.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --fix --force-exclude
        language: unsupported  # pre-commit creates no environment for this language
        types: [python]
      - id: ruff-format
        name: ruff-format
        entry: .venv/bin/ruff format --force-exclude
        language: unsupported
        types: [python]
      - id: codespell
        name: codespell
        entry: .venv/bin/codespell
        language: unsupported
        types: [text]
