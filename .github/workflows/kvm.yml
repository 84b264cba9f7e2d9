# Runs the end-to-end suite on Firecracker with hardware virtualization, and the benchmarks.
name: KVM

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  firecracker:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      # Without KVM the scripts would fall back to emulation, and the figures would not be those of hardware.
      - name: Require KVM
        run: |
          . scripts/lib.sh
          hardware_kvm || die "this runner has no hardware KVM"

      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
          cache-dependency-path: "**/go.sum"

      - name: Keep the guest's kernel and the test environment
        uses: actions/cache@v4
        with:
          path: |
            ~/.cache/agentvm/*
            !~/.cache/agentvm/disk-*
          key: agentvm-${{ runner.arch }}-${{ hashFiles('guest/**', 'images/**', 'scripts/*.sh', 'test/env/**', 'test/tools/**') }}

      # The guest and the images come from Debian 13, whose keys are newer than Ubuntu's copy of the keyring.
      - name: Install the packages
        run: |
          make setup
          docker run --rm debian:trixie-slim cat /usr/share/keyrings/debian-archive-keyring.gpg |
            sudo tee /usr/share/keyrings/debian-archive-keyring.gpg >/dev/null

      - name: Run the suite on Firecracker
        run: make test-firecracker

      - name: Run the benchmarks
        run: |
          make bench | tee "$RUNNER_TEMP/bench.txt"
          {
            echo '```'
            grep -m 1 'model name' /proc/cpuinfo
            cat "$RUNNER_TEMP/bench.txt"
            echo '```'
          } >>"$GITHUB_STEP_SUMMARY"
