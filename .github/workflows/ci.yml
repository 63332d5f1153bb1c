name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  all:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-java@v4
        with: { distribution: temurin, java-version: 17 }
      - uses: actions/setup-go@v5
        with: { go-version: "1.26" }
      - uses: actions/setup-node@v4
        with: { node-version: 20 }
      # scripts/servers uses micromamba to fetch the versions of Postgres that Ubuntu does not have.
      - uses: mamba-org/setup-micromamba@v2
        with: { init-shell: none }
      - run: rustup toolchain install 1.95 --profile default && rustup default 1.95
      - run: .ci/run
