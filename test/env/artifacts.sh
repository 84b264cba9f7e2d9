# shellcheck shell=bash disable=SC2154 # scripts/lib.sh sets the variables
# What the test environment is made of. Each env_* function prints a directory in the cache.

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

# add_blob FILE TYPE moves FILE into the image, and prints its descriptor without the braces.
add_blob() {
	local sum size
	sum=$(sha256sum <"$1") size=$(stat -c %s "$1")
	mv "$1" "blobs/sha256/${sum%% *}"
	echo "\"mediaType\":\"application/vnd.oci.image.$2\",\"size\":$size,\"digest\":\"sha256:${sum%% *}\""
}

build_image() {
	local name=agentvm.test/$1:latest layer config manifest
	"$1_layer"
	mkdir -p blobs/sha256
	layer=$(add_blob layer.tar layer.v1.tar)
	cat >config <<-JSON
		{"architecture":"$host_arch","os":"linux","created":"$(date -u +%FT%TZ)",
		"config":{"Env":["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],"Cmd":["/bin/sh"]},
		"history":[{"created_by":"test/with-env"}],"rootfs":{"type":"layers","diff_ids":["sha256:${layer##*:}]}}
	JSON
	config=$(add_blob config config.v1+json)
	cat >manifest <<-JSON
		{"schemaVersion":2,"mediaType":"application/vnd.oci.image.manifest.v1+json",
		"config":{$config},"layers":[{$layer}]}
	JSON
	manifest=$(add_blob manifest manifest.v1+json)
	cat >index.json <<-JSON
		{"schemaVersion":2,"manifests":[{$manifest,
		"annotations":{"io.containerd.image.name":"$name","org.opencontainers.image.ref.name":"latest"}}]}
	JSON
	cat >manifest.json <<-JSON
		[{"Config":"blobs/sha256/${config##*:},"RepoTags":["$name"],"Layers":["blobs/sha256/${layer##*:}]}]
	JSON
	echo '{"imageLayoutVersion":"1.0.0"}' >oci-layout
	tar --remove-files -cf image.tar oci-layout index.json manifest.json blobs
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
	mkfs.ext4 -q -m 0 -O ^has_journal,^resize_inode,sparse_super2 -E lazy_itable_init=1,num_backup_sb=0 disk.ext4
	# shellcheck disable=SC2016 # the inner shell expands these
	"${as_root[@]}" "$checkout/test/env/enter" --disk "$PWD/disk.ext4" --path "$1" -- \
		sh -ec 'for image; do ctr images import --local "$image"; done; sync -f /var/lib/containerd' - "${@:2}"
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
