# shellcheck shell=bash disable=SC2154 # scripts/lib.sh sets the variables
# Builds the programs and images that --cri and --kube add to the test environment.

# add_kube kube|cri
add_kube() {
	local programs pause busybox python
	[ "$1" = cri ] || programs=$(env_kubernetes):
	programs+=$(env_tool cri)
	pause=$(env_image pause)
	busybox=$(env_image busybox)
	python=$(env_image python)
	disk_dir=$(cached disk-cri "" build_cri_disk "$disk_dir" "$containerd_dir" {"$pause","$busybox","$python"}/image.tar)
	enter+=(--path "$programs" --kube "$1")
}

# env_kubernetes holds the programs of a cluster. Debian packages no Kubernetes server.
env_kubernetes() { cached kubernetes "" fetch_kubernetes; }

fetch_kubernetes() {
	have micromamba || die "--kube takes Kubernetes from conda-forge, and needs micromamba on PATH for that. Install it, or use --cri."
	micromamba create --yes --quiet --prefix "$PWD/conda" --override-channels --channel conda-forge \
		kubernetes-{server,node,client}=1.34.3 etcd=3.4.16 coredns=1.8.4
	cp conda/bin/{etcd,coredns,kubectl,kubelet,kube-{apiserver,controller-manager,scheduler,proxy}} .
	rm -rf conda
}

# A pod's pause process holds its namespaces and reaps its orphans. It is installed as /bin/sh, which every test image runs.
pause_layer() {
	umask 022
	mkdir -p tree/bin
	gcc -Os -s -static -o tree/pause -x c - <<-'C'
		#include <signal.h>
		#include <unistd.h>
		static void leave(int signal) { _exit(0); }
		int main(void) {
			signal(SIGINT, leave);
			signal(SIGTERM, leave);
			signal(SIGCHLD, SIG_IGN);
			for (;;) pause();
		}
	C
	ln -s /pause tree/bin/sh
	tar -C tree --sort=name --owner=0 --group=0 --numeric-owner -cf layer.tar .
	rm -rf tree
}

# build_cri_disk DISK_DIR CONTAINERD_DIR IMAGE... copies a disk, and adds the images to CRI's namespace.
build_cri_disk() {
	cp --sparse=always "$1/disk.ext4" .
	# shellcheck disable=SC2016 # the inner shell expands these
	"${as_root[@]}" "$checkout/test/env/enter" --disk "$PWD/disk.ext4" --path "$2" -- \
		sh -ec 'for image; do ctr --namespace k8s.io images import --local "$image"; done; sync -f /var/lib/containerd' - "${@:3}"
}
