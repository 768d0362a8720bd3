name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15] # macos-15 is Apple silicon
        python: ["3.11", "3.14"] # the oldest and the newest that are supported
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v2
      - if: runner.os == 'Linux'
        name: Install OpenBLAS, llama.cpp and Ollama
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq libopenblas0-pthread
          bash .ci/install-consumers >> "$GITHUB_PATH"
          echo CONSUMERS_REQUIRED=1 >> "$GITHUB_ENV"
      - name: Install the project and a browser
        run: |
          make .venv/.installed-all PYTHON=python
          .venv/bin/playwright install --with-deps chromium
      - run: THOROUGH=1 make test
