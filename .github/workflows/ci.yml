name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    env:
      CCACHE_DIR: /tmp/ccache
      CCACHE_MAXSIZE: 1G
      EXPERTLY_CUDA: "ON" # the kernels must compile, though this runner cannot run them
      UV_TORCH_BACKEND: cpu # PyTorch's CUDA libraries would not fit on the runner's disk
    steps:
      - run: apt-get update -qq && apt-get install -qq --no-install-recommends ca-certificates ccache git
      - uses: actions/checkout@v5
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/cache@v4
        with:
          path: /tmp/ccache
          key: ccache-${{ github.sha }}
          restore-keys: ccache-
      - run: .ci/run
