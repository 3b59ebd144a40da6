# Every hook runs from the project's own environment: use `make lint`.
exclude: _pb2
repos:
  - repo: local
    hooks:
      - id: black
        name: black
        entry: black --quiet
        language: system
        types: [python]
        require_serial: true
      - id: isort
        name: isort
        entry: isort
        language: system
        types: [python]
        require_serial: true
      - id: ruff
        name: ruff
        entry: ruff check --quiet
        language: system
        types: [python]
        require_serial: true
      - id: import-linter
        name: import-linter
        entry: lint-imports
        language: system
        types: [python]
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: proto
        name: generated protobuf code is current
        entry: python scripts/generate_proto.py --check
        language: system
        always_run: true
        pass_filenames: false
