# shellcheck shell=bash disable=SC2154 # scripts/lib.sh sets the variables
# Downloads the official release of Firecracker.

firecracker_version=v1.16.1
declare -A firecracker_sha256=(
	[x86_64]=382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6
	[aarch64]=8d0e69f6d6f9a1724551f607f18504052c16c1828ee3d4d7b6e6c73380871e0e
)

# get_firecracker puts firecracker and jailer in $downloaded_firecracker, or says why it cannot and fails.
get_firecracker() (
	arch=$(uname -m)
	release=$firecracker_version-$arch
	url=${AGENTVM_FIRECRACKER_MIRROR:-https://github.com/firecracker-microvm/firecracker/releases/download}/$firecracker_version/firecracker-$release.tgz
	wanted=${firecracker_sha256[$arch]:-}
	[ -n "$wanted" ] || die "no checksum of Firecracker for $arch is pinned: put firecracker and jailer $firecracker_version on PATH"

	mkdir -p "$cache" && scratch=$(mktemp -d "$cache/firecracker.XXXXXX") || exit
	trap 'rm -rf "$scratch"' EXIT
	say "downloading $url"
	curl --fail --location --progress-bar --connect-timeout 20 --output "$scratch/release.tgz" "$url" || die "the download failed"
	found=$(sha256sum <"$scratch/release.tgz")
	[ "${found%% *}" = "$wanted" ] || die "the download's SHA-256 is ${found%% *}, not $wanted, so it was discarded"
	for program in firecracker jailer; do
		tar -xOzf "$scratch/release.tgz" "release-$release/$program-$release" >"$scratch/$program" || die "the release has no $program"
	done
	install -D -m 755 -t "$downloaded_firecracker" "$scratch"/{firecracker,jailer}
)

have_pinned_firecracker() {
	have_firecracker && [[ $(firecracker --version) == "Firecracker $firecracker_version"* && $(jailer --version) == "Jailer $firecracker_version"* ]]
}

# want_firecracker downloads Firecracker if the machine can run it natively and lacks the pinned version.
want_firecracker() {
	! hardware_kvm || have_pinned_firecracker || get_firecracker || say "going on without Firecracker $firecracker_version"
}
