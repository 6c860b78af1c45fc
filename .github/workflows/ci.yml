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
    env:
      CCACHE_DIR: /tmp/ccache
      CCACHE_MAXSIZE: 1G
      EXPERTLY_CUDA: "ON" # the kernels must compile, though this runner cannot run them
      UV_TORCH_BACKEND: cpu # PyTorch's CUDA libraries would not fit on the runner's disk
    steps:
      - uses: actions/checkout@v5
      - name: Install nvcc and ccache
        working-directory: /tmp
        run: |
          curl -fsSLO https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64/cuda-keyring_1.1-1_all.deb
          sudo dpkg -i cuda-keyring_1.1-1_all.deb
          sudo apt-get update -qq
          # clang-tidy reads cuRAND's headers when it checks CUDA.
          sudo apt-get install -qq --no-install-recommends ccache cuda-nvcc-13-0 cuda-cudart-dev-13-0 libcurand-dev-13-0
      - uses: actions/cache@v4
        with:
          path: /tmp/ccache
          key: ccache-${{ github.sha }}
          restore-keys: ccache-
      - run: .ci/run
