# The scripts do the work, and install or build whatever is missing. docs/testing.md explains the test targets.
.PHONY: build setup install dist demo test test-unit test-qemu test-api test-firecracker test-docker test-kube test-long soak examples critest bench fuzz lint clean

build: setup
	@scripts/build $(if $(ARCH),--arch $(ARCH))

setup:
	@scripts/setup

install: setup
	@scripts/install $(if $(PREFIX),--prefix $(PREFIX)) $(INSTALL_FLAGS)

dist: setup
	@scripts/dist $(if $(ARCH),--arch $(ARCH))

demo: setup
	@scripts/demo

test: setup
	@scripts/test unit qemu api docker-26 cri firecracker-if-possible

test-docker: setup
	@scripts/test docker docker-26

test-unit test-qemu test-api test-firecracker test-kube test-long: setup
	@scripts/test $(@:test-%=%)

soak: setup
	@scripts/soak $(SOAK_FLAGS)

examples: setup
	@scripts/test examples

critest: setup
	@scripts/critest

bench: setup
	@scripts/test bench

fuzz: setup
	@scripts/fuzz

lint: setup
	@scripts/lint

clean:
	rm -rf build
