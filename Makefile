# The scripts do the work, and install or build whatever is missing. docs/testing.md explains the test targets.
.PHONY: build setup demo test test-unit test-qemu test-firecracker test-long bench lint clean

build: setup
	@scripts/build $(if $(ARCH),--arch $(ARCH))

setup:
	@scripts/setup

demo: setup
	@scripts/demo

test: setup
	@scripts/test unit qemu firecracker-if-possible

test-unit test-qemu test-firecracker test-long: setup
	@scripts/test $(@:test-%=%)

bench: setup
	@scripts/test bench

lint: setup
	@scripts/lint

clean:
	rm -rf build
