name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-latest, python: "3.11"}
          - {os: ubuntu-latest, python: "3.14"} # the newest that the pinned torch supports
          - {os: macos-15, python: "3.13"} # Apple silicon
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: bash .ci/run

  # As a user installs it, with the lowest versions that we declare and with the newest Python.
  install:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.11", resolution: lowest-direct}
          - {python: "3.15", resolution: highest}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install uv
      - run: bash .ci/install ${{ matrix.resolution }}
