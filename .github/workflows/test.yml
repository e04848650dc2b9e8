name: test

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
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: launch/requirements/*.txt
      - name: Keep the tests' small model between runs
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: smollm2
      # The runner has no GPU: the kernels are compiled, and the small tests of them are emulated.
      - run: launch/test
