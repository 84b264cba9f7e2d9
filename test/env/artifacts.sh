# shellcheck shell=bash disable=SC2154 # scripts/lib.sh sets the variables
# What the test environment is made of. Each env_* function prints a directory in the cache.
# shellcheck source=images/lib.sh
. "$checkout/images/lib.sh"

# env_tool NAME holds the programs of the module test/tools/NAME.
env_tool() {
	local inputs
	inputs=$(cat "$checkout/test/tools/$1"/go.{mod,sum})
	cached "$1" "$inputs" build_tool "$1"
}

build_tool() {
	local cgo=0 tags=
	case $1 in
	containerd) tags=no_btrfs,no_devmapper,no_zfs ;;
	runc) cgo=1 tags=seccomp ;;
	esac
	use_go
	say "compiling $1, which takes up to 3 minutes on two cores"
	CGO_ENABLED=$cgo go build -C "$checkout/test/tools/$1" -trimpath -buildvcs=false -ldflags '-s -w' -tags "$tags" \
		-o "$PWD/" tool
}

# env_containerd 2|1.7 holds containerd, ctr and the runc shim.
env_containerd() {
	if [ "$1" = 2 ]; then env_tool containerd; else cached containerd-1.7 "" extract_old_containerd; fi
}

extract_old_containerd() {
	debian_unpack "$host_arch" package download containerd
	mv package/usr/bin/{containerd,containerd-shim-runc-v2,ctr} .
	rm -rf package
}

# env_gvisor holds Debian 13's runsc, which has no shim of its own.
env_gvisor() { cached gvisor "" extract_gvisor; }

extract_gvisor() {
	debian_unpack "$host_arch" package download runsc
	mv package/usr/bin/runsc runsc.real
	# This release takes every network namespace of a recent kernel for the host's, so it runs without a network.
	# shellcheck disable=SC2016 # for the script
	printf '%s\n' '#!/bin/sh' 'exec "$0.real" --network=none "$@"' >runsc
	chmod +x runsc
	rm -rf package
}

# env_image busybox|python holds image.tar, which both containerd and Docker can load.
env_image() { cached "image-$1" "$(declare -f "$1_layer" add_blob)" build_image "$1"; }

busybox_layer() {
	local applet
	debian_unpack "$host_arch" package download busybox-static
	umask 022
	mkdir -p tree/{bin,dev,etc,home,proc,root,sys,tmp,var}
	chmod 700 tree/root
	chmod 1777 tree/tmp
	cp package/usr/bin/busybox tree/bin/
	for applet in $(tree/bin/busybox --list); do
		[ "$applet" = busybox ] || ln -s busybox "tree/bin/$applet"
	done
	printf '%s\n' root:x:0:0:root:/root:/bin/sh nobody:x:65534:65534:nobody:/home:/bin/false >tree/etc/passwd
	printf '%s\n' root:x:0: nogroup:x:65534: >tree/etc/group
	tar -C tree --sort=name --owner=0 --group=0 --numeric-owner -cf layer.tar .
	rm -rf package tree
}

python_layer() {
	local source
	source=$(debian_source)
	need_root "making the Python image"
	# mmdebstrap ignores the machine's apt settings, which may hold the only way to the mirror.
	apt-config dump | grep -iE '^Acquire::(https?::|Check-)' >apt.conf || true
	# shellcheck disable=SC2016 # mmdebstrap gives the hook its $1
	"${as_root[@]}" unshare --mount mmdebstrap --mode=root --variant=apt --format=tar \
		--include=python3,curl,git,ca-certificates --aptopt="$PWD/apt.conf" \
		--dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/'{doc,info,locale,man}'/*' \
		--customize-hook='rm "$1/etc/apt/apt.conf.d/99mmdebstrap"' \
		trixie - "$source" >layer.tar
	rm apt.conf
}

is_bench_image() { [[ $1 =~ ^(workbench|large)$ ]]; }

# bench_image workbench|large holds image.tar.
bench_image() {
	local inputs
	case $1 in
	workbench) inputs=$(cat "$checkout"/test/bench/workbench/* && declare -f debian_layer add_downloads) ;;
	large) inputs=$(declare -f busybox_layer) ;;
	esac
	cached "image-$1" "$inputs$(declare -f "$1_layer" add_blob)" build_image "$1"
}

# workbench_layer has the tools and the inputs of the benchmark's real work. The C sources are zlib's example programs.
workbench_layer() {
	local recipe=../test/bench/workbench examples=package/usr/share/doc/zlib1g-dev/examples inputs=usr/local/share/bench
	"$checkout/scripts/setup" python3-venv
	debian_unpack "$host_arch" package download zlib1g-dev
	mkdir -p download/$inputs/{small,full}/c
	cp $examples/zpipe.c download/$inputs/small/c/
	cp $examples/{zpipe,enough,fitblk,gun,gzappend,gzjoin}.c download/$inputs/full/c/
	rm -rf package
	debian_layer $recipe
	add_downloads $recipe
}

# large_layer is busybox and 1 GB in 10,000 files. Their content is random, so that nothing can share or skip its blocks.
large_layer() {
	busybox_layer
	mkdir data
	head -c 1GB /dev/urandom | split --bytes 100KB --suffix-length 3 - data/
	tar --owner=0 --group=0 --numeric-owner --remove-files --append -f layer.tar ./data
}

# env_disk CONTAINERD_DIR holds disk.ext4, on which that containerd has already unpacked the images. Each run gets a
# copy, because an import takes seconds on the machine and minutes in the lab.
env_disk() {
	local busybox python
	busybox=$(env_image busybox)
	python=$(env_image python)
	cached disk "" build_disk "$1" "$busybox/image.tar" "$python/image.tar"
}

build_disk() {
	truncate -s 32G disk.ext4
	# Without a journal, ext4 steps over every inode that was freed in the last minute each time that it makes a file.
	mkfs.ext4 -q -m 0 -J size=32 -O ^resize_inode,sparse_super2 -E lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0 disk.ext4
	# shellcheck disable=SC2016 # the inner shell expands these
	"${as_root[@]}" "$checkout/test/env/enter" --disk "$PWD/disk.ext4" --path "$1" -- \
		sh -ec 'for image; do ctr images import --local "$image"; done; sync -f /var/lib/containerd' - "${@:2}"
}

# env_python NAME REQUIREMENTS... holds venv/, with exactly those packages, and bin/NAME, which runs its Python.
env_python() {
	local requirements
	requirements=$(cat "${@:2}")
	"$checkout/scripts/setup" python3-venv
	cached "$1" "$(/usr/bin/python3 --version)" build_python "$1" "$requirements"
}

build_python() {
	/usr/bin/python3 -m venv venv
	echo "$2" >requirements.txt
	venv/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --requirement requirements.txt
	mkdir bin
	# shellcheck disable=SC2016 # for the script
	printf '%s\n' '#!/bin/sh' 'exec "${0%/*}/../venv/bin/python" "$@"' >"bin/$1"
	chmod +x "bin/$1"
}

# add_images NAME... adds base images or the benchmark's images to the disk, and what the examples need to PATH.
add_images() {
	local name image python
	for name in $(printf '%s\n' "$@" | sort -u); do
		if is_bench_image "$name"; then image=$(bench_image "$name"); else image=$(base_image "$name"); fi
		disk_dir=$(cached "disk-$name" "" extend_disk "$disk_dir" "$containerd_dir" "$image/image.tar")
	done
	python=$(env_python examples-python "$checkout/examples/requirements.txt")
	enter+=(--path "$python/bin")
}

# extend_disk DISK_DIR CONTAINERD_DIR IMAGE
extend_disk() {
	cp --sparse=always "$1/disk.ext4" .
	# shellcheck disable=SC2016 # the inner shell expands this
	"${as_root[@]}" "$checkout/test/env/enter" --disk "$PWD/disk.ext4" --path "$2" -- \
		sh -ec 'ctr images import --local "$0"; sync -f /var/lib/containerd' "$3"
}

# env_clients holds root/, a Debian with the programs whose trust and signing the long tests check. It has OpenTofu
# only if micromamba is installed, since Debian does not package that.
env_clients() { cached clients "$(have micromamba && echo OpenTofu)" build_clients; }

build_clients() {
	local source
	source=$(debian_source)
	apt-config dump | grep -iE '^Acquire::(https?::|Check-)' >apt.conf || true
	"${as_root[@]}" unshare --mount mmdebstrap --mode=root --variant=essential --aptopt="$PWD/apt.conf" \
		--include=ca-certificates,python3-requests,nodejs,default-jdk-headless,chromium,awscli trixie root "$source"
	have micromamba || return 0
	micromamba create --yes --quiet --prefix "$PWD/conda" --override-channels --channel conda-forge opentofu
	"${as_root[@]}" install conda/bin/tofu root/usr/local/bin/
	rm -rf conda
}
