# shellcheck shell=bash
# Helpers that all scripts share: messages, the cache, the Go toolchain, and checks of what this machine can run.
set -euo pipefail
shopt -s inherit_errexit

checkout=$(realpath "${BASH_SOURCE[0]%/*}/..")
cache=$(realpath -m "${AGENTVM_CACHE:-${XDG_CACHE_HOME:-${HOME:-/root}/.cache}/agentvm}")
host_arch=$(dpkg --print-architecture)
downloaded_firecracker=$cache/firecracker
# The pinned Firecracker goes first on PATH. The sbin directories are added because Debian omits them for ordinary users.
PATH=$downloaded_firecracker:$PATH:/usr/sbin:/sbin

say() { echo "agentvm: $*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null; }

# as_root is the prefix for a command that needs root.
as_root=()
# shellcheck disable=SC2034 # used by the scripts that source this file
[ "$EUID" = 0 ] || as_root=(sudo --preserve-env env "PATH=$PATH" "AGENTVM_CACHE=$cache")

need_root() {
	[ "$EUID" = 0 ] || have sudo || die "$1 needs root: run this as root, or install sudo"
}

# cached NAME INPUTS RECIPE [ARG...] prints the directory that the function RECIPE fills. The recipe runs in that directory,
# and only if its code, its arguments or the string INPUTS have changed.
cached() {
	local name=$1 inputs=$2 key dir
	shift 2
	key=$({ declare -f "$1"; echo "$inputs" "$@"; } | sha256sum)
	dir=$cache/$name-${key:0:16}
	if [ ! -d "$dir" ]; then
		mkdir -p "$cache"
		(
			flock -n 9 || { say "waiting for another build of $name"; flock 9; }
			[ ! -d "$dir" ] || exit 0
			say "preparing $name (kept in $cache)"
			trap 'rm -rf "$dir.part"' EXIT
			rm -rf "$dir.part"
			mkdir "$dir.part"
			cd "$dir.part"
			SECONDS=0
			"$@" 9>&-
			mv "$dir.part" "$dir"
			say "$name took $SECONDS s"
		) 9>"$cache/.$name.lock" >&2 </dev/null
	fi
	echo "$dir"
}

# The newest Go that any of our modules asks for.
wanted_go() { sed -n 's/^go //p' "$checkout"/{,cni-plugin/standard/}go.mod "$checkout"/test/tools/*/go.mod | sort -V | tail -n 1; }

# fetch_go downloads a Go release as a module, which is verified against the checksum database. GOTOOLCHAIN does the same, but
# Debian 12's Go is too old to support it.
fetch_go() {
	local module=golang.org/toolchain@v0.0.1-go$1.linux-$host_arch
	GOTOOLCHAIN=local GOMODCACHE=$PWD/modules GOFLAGS=-modcacherw go mod download "$module"
	mv "modules/$module" go
	rm -rf modules
	chmod -R +x go/bin go/pkg/tool
	find go -name _go.mod -execdir cp _go.mod go.mod \;
}

# use_go puts a Go that is new enough first on PATH.
use_go() {
	local wanted found dir
	# With the same settings everywhere, the build, the tests and the linters compile each package once.
	export CGO_ENABLED=0 GOFLAGS="${GOFLAGS:-} -trimpath"
	have go || die "Go is not installed: run 'make setup'"
	wanted=$(wanted_go)
	found=$(cd / && GOTOOLCHAIN=local go env GOVERSION)
	dpkg --compare-versions "${found#go}" lt "$wanted" 2>/dev/null || return 0
	dir=$(cached "go$wanted" "" fetch_go "$wanted")
	PATH=$dir/go/bin:$PATH
	unset GOROOT
}

# A /dev/kvm can exist without the CPU's support, and is then too slow and too incomplete to boot a guest.
hardware_kvm() {
	[ -c /dev/kvm ] && { [ "$host_arch" != amd64 ] || grep -qwE 'vmx|svm' /proc/cpuinfo; }
}

have_firecracker() { have firecracker && have jailer; }

default_vmm() {
	if have_firecracker && hardware_kvm; then echo firecracker; else echo qemu; fi
}

# why_no_firecracker prints why Firecracker can run neither natively nor in the lab, or nothing if it can.
why_no_firecracker() {
	if ! have_firecracker; then
		echo "firecracker and jailer are not both on PATH"
	elif ! hardware_kvm && [ "$host_arch" != amd64 ]; then
		echo "this machine has no hardware KVM, and the lab exists only for x86-64"
	fi
}
