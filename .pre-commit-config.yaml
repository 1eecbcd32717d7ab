# The tools come from the `lint` extra, so that they are the versions CI runs.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: ruff check --fix
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: system
        types_or: [python, pyi]
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: system
        files: ^csrc/
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^torchfedshard/
        pass_filenames: false
      - id: layers
        name: import layers
        entry: lint-imports
        language: system
        files: ^torchfedshard/
        pass_filenames: false
