# Builds and tests the files of a release, and keeps them as the run's artifacts. It publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  TORCH_MINORS: 2.10 2.11 2.12 2.13 2.14 2.15 2.16

jobs:
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
        include:
          # Later releases of torch need Python 3.11.
          - python: "3.10"
            minors: 2.10 2.11 2.12 2.13 2.14
    env:
      MINORS: ${{ matrix.minors }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for CUDA builds of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - name: Build the wheel
        run: make wheel TORCH_MINORS="${MINORS:-$TORCH_MINORS}"
      - name: Test it with each minor's last release
        run: |
          rm -r build/release/torch-*
          for minor in ${MINORS:-$TORCH_MINORS}; do
            UV_NO_CACHE=1 make "test-wheel-$minor"
            rm -r "build/release/test-$minor"
          done
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/

  sdist-and-cmake:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for CUDA builds of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: make sdist-and-cmake
      - uses: actions/upload-artifact@v4
        with:
          name: sdist-and-cmake
          path: dist/
