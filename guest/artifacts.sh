# shellcheck shell=bash disable=SC2154 # scripts/lib.sh sets the variables
# The slow parts of the guest. Each guest_* function prints a directory in the cache.

# guest_kernel ARCH holds vmlinux.
guest_kernel() {
	local dir=$checkout/guest/kernel inputs
	inputs=$(cat "$dir/build" "$dir/report-now.c" "$dir/kaslr.S" "$dir"/{shares,changes}/*; grep -h ^CONFIG_ "$dir/common.config" "$dir/${1/amd64/x86_64}.config" | LC_ALL=C sort)
	cached "kernel-$1" "$inputs" build_kernel "$1"
}

build_kernel() {
	debian_unpack "$host_arch" package download linux-source-6.12
	say "unpacking and compiling Linux, which takes about 10 minutes on two cores"
	tar -xf package/usr/src/linux-source-6.12.tar.xz
	"$checkout/guest/kernel/build" "$1" "$PWD/linux-source-6.12" obj "$PWD/vmlinux"
	rm -rf package linux-source-6.12 obj
}

# guest_crun ARCH holds a tree with crun, its loader and its libraries.
guest_crun() { cached "crun-$1" "" extract_crun "$1"; }

extract_crun() {
	local loader libraries queue=(usr/bin/crun) file library
	debian_unpack "$1" packages install crun
	loader=$(LC_ALL=C readelf --program-headers packages/usr/bin/crun | sed -n 's/.*interpreter: \/\(.*\)]/\1/p')
	libraries=$(cd packages && echo usr/lib/*-linux-gnu)
	install -D "packages/$libraries/${loader##*/}" "$loader"
	while [ ${#queue[@]} != 0 ]; do
		file=${queue[0]} queue=("${queue[@]:1}")
		[ ! -e "$file" ] || continue
		install -D "packages/$file" "$file"
		for library in $(LC_ALL=C readelf --dynamic "$file" | sed -n 's/.*(NEEDED).*\[\(.*\)]/\1/p'); do
			[ "$library" = "${loader##*/}" ] || queue+=("$libraries/$library")
		done
	done
	rm -rf packages
}
