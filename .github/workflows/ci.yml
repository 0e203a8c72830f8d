name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # With no target, .ci/run also runs the steps that need the machine to themselves.
        target: ["", compatibility]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for a CUDA build of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - name: Install ccache and GoogleTest
        run: sudo apt-get update && sudo apt-get install -y ccache libgtest-dev
      - run: .ci/run ${{ matrix.target }}
        env:
          # Set this repository variable to PyTorch's index of CPU builds. Without it, both environments get CUDA builds.
          CPU_TORCH_INDEX: ${{ vars.CPU_TORCH_INDEX }}
