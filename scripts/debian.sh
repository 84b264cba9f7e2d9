# shellcheck shell=bash
# Fetches Debian 13's packages from the machine's mirror, without changing the machine's apt state.

debian_mirror() {
	local mirror=${AGENTVM_DEBIAN_MIRROR:-}
	[ -n "$mirror" ] || mirror=$(mirror_among_sources)
	# Ubuntu has no Debian mirror among its sources, so mmdebstrap's default mirror is used there.
	[ -n "$mirror" ] || mirror=$(grep -om1 'https\?://[a-z.]*/debian\b' "$(command -v mmdebstrap)") ||
		die "found no Debian mirror in apt's sources: set AGENTVM_DEBIAN_MIRROR to one"
	echo "$mirror"
}

# mirror_among_sources prints a source whose index says that it is Debian, or nothing. A suite's name proves nothing,
# since other vendors have a "stable main" or a "bookworm main" too.
# shellcheck disable=SC2016 # apt expands the formats
mirror_among_sources() (
	local known source scratch
	known=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' 'Component: main')
	[ -z "$known" ] || { head -n 1 <<<"$known"; return; }
	# apt may have no indexes yet, so each source that could be Debian is queried.
	scratch=$(mktemp -d)
	trap 'rm -rf "$scratch"' EXIT
	for source in $(apt-get indextargets --no-release-info --format '$(RELEASE) $(COMPONENT) $(REPO_URI)' |
		awk '$1 ~ /^(bookworm|trixie|stable|oldstable)$/ && $2 == "main" && !seen[$3]++ { print $3 }'); do
		rm -f "$scratch/index"
		/usr/lib/apt/apt-helper -o APT::Sandbox::User="$(id -un)" download-file "${source%/}/dists/trixie/InRelease" "$scratch/index" \
			>/dev/null 2>&1 || continue
		! grep -qx 'Origin: Debian' "$scratch/index" || { echo "$source"; return; }
	done
)

debian_source() {
	local mirror
	mirror=$(debian_mirror)
	echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main"
}

# debian_unpack ARCH DIR download|install PACKAGE... unpacks packages into DIR, and runs none of their scripts.
# "download" takes just those named, and "install" their dependencies too.
debian_unpack() (
	local arch=$1 dir=$2 verb=$3 state deb
	shift 3
	mkdir -p "$dir"
	dir=$(realpath "$dir")
	state=$(mktemp -d "$PWD/apt.XXXXXX")
	trap 'rm -rf "$state"' EXIT
	mkdir -p "$state"/{lists/partial,archives/partial,none}
	touch "$state/status"
	debian_source >"$state/sources.list"
	# The machine's proxy and credentials still apply. Its hooks, pins and extra indexes do not.
	cat >"$state/apt.conf" <<-CONF
		#clear APT::Update;
		#clear DPkg;
		#clear APT::Architectures;
		#clear APT::Default-Release;
		#clear Acquire::IndexTargets::deb::DEP-11;
		APT::Architecture "$arch";
		APT::Install-Recommends "false";
		APT::Sandbox::User "$(id -un)";
		Acquire::Languages "none";
		Acquire::Retries "3";
		Dir::State "$state";
		Dir::State::status "$state/status";
		Dir::Cache "$state";
		Dir::Cache::pkgcache "pkgcache.bin";
		Dir::Etc::sourcelist "$state/sources.list";
		Dir::Etc::sourceparts "$state/none";
		Dir::Etc::preferences "$state/none/preferences";
		Dir::Etc::preferencesparts "$state/none";
	CONF
	cd "$state/archives" || exit
	say "downloading from Debian 13: $*"
	apt-get -c "$state/apt.conf" -qq --error-on=any update
	apt-get -c "$state/apt.conf" -qq --download-only "$verb" "$@"
	for deb in *.deb; do
		dpkg-deb --extract "$deb" "$dir"
	done
)
