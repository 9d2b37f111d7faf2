# Builds the wheels and the sdist, and runs `pack` from each. A tag such as v0.1.0 also puts them in
# a draft release. Nothing is sent to a package index.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        # Each wheel is built on its own processor, so that it can be run there.
        include:
          - { name: linux-x86_64, runner: ubuntu-24.04, command: build }
          - { name: linux-aarch64, runner: ubuntu-24.04-arm, command: build }
          - { name: macos-x86_64, runner: macos-15-intel, command: build }
          - { name: macos-aarch64, runner: macos-15, command: build }
          - { name: sdist, runner: ubuntu-24.04, command: sdist }
    env:
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: PyO3/maturin-action@v1
        with:
          command: ${{ matrix.command }}
          args: --out dist ${{ matrix.command == 'build' && '--release --locked' || '' }}
          manylinux: ${{ startsWith(matrix.name, 'linux') && '2_28' || 'off' }}
          rust-toolchain: ${{ env.RUSTUP_TOOLCHAIN }}
      - name: Install it and pack the example
        working-directory: ${{ runner.temp }}
        run: |
          python -m venv clean
          clean/bin/pip install "$GITHUB_WORKSPACE"/dist/*
          clean/bin/trainio pack "$GITHUB_WORKSPACE/examples/chats.jsonl" --pack-size 512 \
            --tokenizer "$GITHUB_WORKSPACE/examples/tokenizer" -o chats.parquet
          clean/bin/trainio verify chats.parquet
          if [ "$GITHUB_REF_TYPE" = tag ]; then
            test "$(clean/bin/trainio --version)" = "trainio ${GITHUB_REF_NAME#v}"
          fi
      - uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.name }}
          path: dist
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
