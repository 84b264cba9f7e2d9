# shellcheck shell=bash disable=SC2154 # scripts/lib.sh sets the variables
# Makes images from Debian 13's packages, with no registry and no daemon. images/NAME/ has the list of an image's
# packages, the script `finish` that runs inside it, and maybe the script `download`, for what Debian does not have.

is_base_image() { [[ $1 =~ ^[a-z]+$ && -f $checkout/images/$1/packages ]]; }

base_image_names() { find "$checkout/images" -name packages -printf '%P\n' | cut -d/ -f1 | sort | xargs; }

# base_image NAME prints a directory in the cache that holds image.tar.
base_image() (
	local inputs
	inputs=$(cat "$checkout/images/$1"/{packages,finish} && declare -f debian_layer add_blob)
	[ ! -f "$checkout/images/$1/download" ] || inputs+=$(cat "$checkout/images/$1/download" && declare -f add_downloads)
	eval "$1_layer() { debian_layer $1; add_downloads $1; }"
	cached "image-$1" "$inputs" build_image "$1"
)

debian_layer() {
	local recipe=$checkout/images/$1 source packages
	source=$(debian_source)
	packages=$(sed 's/#.*//' "$recipe/packages" | xargs)
	need_root "making the image $1"
	# mmdebstrap ignores the machine's apt settings, which may hold the only way to the mirror.
	apt-config dump | grep -iE '^Acquire::(https?::|Check-)' >apt.conf || true
	# Java cannot be installed without the manual's directories.
	# shellcheck disable=SC2016 # mmdebstrap gives the hooks their $1
	"${as_root[@]}" unshare --mount mmdebstrap --mode=root --variant=apt --format=tar \
		--include="$packages" --aptopt="$PWD/apt.conf" --dpkgopt=force-unsafe-io \
		--dpkgopt='path-exclude=/usr/share/'{doc,info,locale,man}'/*' \
		--dpkgopt='path-include=/usr/share/'{'doc/*/copyright','man/man[1-8]'} \
		--customize-hook="upload ${recipe@Q}/finish /finish" \
		--customize-hook='chroot "$1" env -i HOME=/root PATH=/usr/sbin:/usr/bin sh -eu /finish' \
		--customize-hook='cd "$1"; rm -f finish etc/apt/apt.conf.d/99mmdebstrap etc/hostname etc/resolv.conf' \
		trixie - "$source" >layer.tar
	rm apt.conf
}

# The script runs on the machine, whose package clients know their mirrors, and fills the image's /usr/local.
add_downloads() {
	local script=$checkout/images/$1/download
	[ -f "$script" ] || return 0
	mkdir -p download/usr/local/bin
	(cd download && umask 022 && bash -euo pipefail "$script" "$PWD/usr/local" "$host_arch")
	tar -C download --owner=0 --group=0 --numeric-owner --mode=a+rX,go-w --append -f layer.tar ./usr/local
	rm -rf download
}

# add_blob FILE TYPE moves FILE into the image, and prints its descriptor without the braces.
add_blob() {
	local sum size
	sum=$(sha256sum <"$1") size=$(stat -c %s "$1")
	mv "$1" "blobs/sha256/${sum%% *}"
	echo "\"mediaType\":\"application/vnd.oci.image.$2\",\"size\":$size,\"digest\":\"sha256:${sum%% *}\""
}

# build_image NAME makes image.tar, which both containerd and Docker can load, from the layer.tar of NAME_layer. The
# image is named below .test, which no registry can ever answer for.
build_image() {
	local name=agentvm.test/$1:latest layer config manifest
	"$1_layer"
	mkdir -p blobs/sha256
	layer=$(add_blob layer.tar layer.v1.tar)
	cat >config <<-JSON
		{"architecture":"$host_arch","os":"linux","created":"$(date -u +%FT%TZ)",
		"config":{"Env":["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],"Cmd":["/bin/sh"]},
		"history":[{"created_by":"agentvm: images/build $1"}],"rootfs":{"type":"layers","diff_ids":["sha256:${layer##*:}]}}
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
