name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: dtolnay/rust-toolchain@stable
        with:
          components: clippy, rustfmt
      - run: .ci/run
      - run: cargo xtask package

  long:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: dtolnay/rust-toolchain@stable
      - run: cargo xtask test --all
      - run: cargo xtask test-adapters
      - run: cargo xtask test-fast-math
      - run: cargo xtask test-models
      - run: cargo xtask test-mpi
      - run: cargo xtask fuzz 10

  # An Apple silicon runner. It is a virtual machine, whose GPU has fewer features than a Mac's.
  macos:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@stable
        with:
          components: clippy
      - run: cargo clippy --locked --all-targets --features full -- -D warnings
      - run: cargo run --features full -- devices --check --bench
      # Whatever the report says, the suite tells more.
      - run: cargo xtask test --all
        if: ${{ !cancelled() }}
      - run: cargo xtask test-models
      - run: cargo xtask fuzz 20
