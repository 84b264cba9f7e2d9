# shellcheck shell=bash disable=SC2154 # scripts/lib.sh sets the variables
# Builds the parts of the lab. Each lab_* function prints a directory in the cache.

# lab_host holds Debian 13's QEMU 10 and virtiofsd with their libraries. The lab hangs now and then under Debian 12's
# QEMU 7.2, and this way every machine runs the same one.
lab_host() { cached lab-host "" extract_lab_host; }

extract_lab_host() {
	debian_unpack amd64 . install qemu-system-x86 virtiofsd
	rm -rf usr/share/{doc,locale,man}
}

# lab_kernel holds Debian 13's kernel as vmlinuz, and its modules below lib/modules.
lab_kernel() { cached lab-kernel "" extract_lab_kernel; }

extract_lab_kernel() {
	local modules
	debian_unpack amd64 packages install linux-image-cloud-amd64
	modules=$(echo packages/usr/lib/modules/*)
	mkdir -p lib/modules
	mv "$modules" lib/modules/
	mv packages/boot/vmlinuz-* vmlinuz
	rm -rf packages
	# Decompressing is slow under emulation.
	find lib -name '*.ko.xz' -exec xz --decompress {} +
	depmod --basedir . "${modules##*/}"
}

# lab_boot holds the lab program, vmlinuz, and an initramfs with that program as /init.
lab_boot() {
	local kernel inputs
	kernel=$(lab_kernel)
	inputs=$(cat "$checkout"/test/lab/*.go "$checkout/guest/initramfs")
	cached lab-boot "$inputs" build_lab_boot "$kernel"
}

build_lab_boot() {
	local kernel=$1 release modules module count=100
	release=$(ls "$kernel/lib/modules")
	use_go
	CGO_ENABLED=0 go build -C "$checkout" -trimpath -buildvcs=false -ldflags '-s -w' -o "$PWD/lab" ./test/lab
	ln -s "$kernel/vmlinuz" vmlinuz
	mkdir -p tree/modules
	# Load the modules that create a device node, because no udev creates it in advance, and the modules that containerd checks for.
	modules=$(modprobe --config /dev/null --dirname "$kernel" --set-version "$release" --show-depends --all \
		virtio_blk kvm_amd tun loop overlay erofs | sed -n 's/^insmod \(.*\.ko\) *$/\1/p' | awk '!seen[$0]++')
	while read -r module; do
		cp "$module" "tree/modules/$((count++))-${module##*/}"
	done <<<"$modules"
	printf '#!/bin/sh\nexec modprobe --config /dev/null --dirname %q "$@"\n' "$kernel" >tree/modprobe
	"$checkout/guest/initramfs" lab tree >initramfs.cpio
	rm -r tree
}
