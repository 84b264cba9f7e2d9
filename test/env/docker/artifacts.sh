# shellcheck shell=bash disable=SC2154 # scripts/lib.sh and test/with-env set the variables
# Builds the test environment's Docker. Each env_* function prints a directory in the cache.

# env_docker_packages holds Debian 13's Docker 26. client/ works with either daemon, daemon/ is version 26 of dockerd, and
# iptables/ is what the Python image needs to run dockerd itself.
env_docker_packages() { cached docker-packages "" extract_docker_packages; }

extract_docker_packages() {
	debian_unpack "$host_arch" package download docker.io docker-cli docker-compose tini
	mkdir client daemon
	mv package/usr/bin/docker package/usr/libexec/docker/cli-plugins/docker-compose client/
	mv package/usr/bin/tini-static client/docker-init
	mv package/usr/sbin/{dockerd,docker-proxy} daemon/
	rm -rf package
	debian_unpack "$host_arch" iptables download iptables libxtables12 libnftnl11 libmnl0
	rm -rf iptables/usr/share
}

# env_docker_disk DISK_DIR VERSION PATH holds a copy of DISK_DIR/disk.ext4, with the test images loaded into that Docker version.
env_docker_disk() {
	local busybox python
	busybox=$(env_image busybox)
	python=$(env_image python)
	cached docker-disk "" build_docker_disk "$@" "$busybox/image.tar" "$python/image.tar"
}

build_docker_disk() {
	cp --sparse=always "$1/disk.ext4" .
	# shellcheck disable=SC2016 # the inner shell expands these
	"${as_root[@]}" "$checkout/test/env/enter" --disk "$PWD/disk.ext4" --path "$3" --docker "$2" -- \
		sh -ec 'for image; do docker load --input "$image"; done; sync -f /var/lib/docker' - "${@:4}"
}

# add_docker current|26
add_docker() {
	local packages daemon
	packages=$(env_docker_packages)
	daemon=$packages/daemon
	[ "$1" = 26 ] || daemon=$(env_tool docker)
	disk_dir=$(env_docker_disk "$disk_dir" "$1" "$daemon:$packages/client:$containerd_dir:$runc_dir")
	enter+=(--path "$daemon:$packages/client" --docker "$1")
}
