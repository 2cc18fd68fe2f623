name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    # Debian, whose packages the scripts install.
    container: rust:1.95-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup component add clippy rustfmt
      - run: bash .ci/run
