# shellcheck shell=bash
# Debian 13's packages, from the machine's own mirror, without touching the machine's apt state.

debian_mirror() {
	local mirror=${AGENTVM_DEBIAN_MIRROR:-}
	# shellcheck disable=SC2016 # apt expands these
	[ -n "$mirror" ] || mirror=$(apt-get indextargets --no-release-info --format '$(RELEASE) $(COMPONENT) $(REPO_URI)' |
		awk '$1 ~ /^(bookworm|trixie|stable|oldstable)$/ && $2 == "main" { print $3 }' | preferred_mirror)
	# Ubuntu has no Debian mirror among its sources, so it gets the one that mmdebstrap would choose.
	[ -n "$mirror" ] || mirror=$(grep -om1 'https\?://[a-z.]*/debian\b' "$(command -v mmdebstrap)") ||
		die "found no Debian mirror in apt's sources: set AGENTVM_DEBIAN_MIRROR to one"
	echo "$mirror"
}

# Other vendors name their suites after Debian's, so prefer a source whose signed index says that it is Debian.
preferred_mirror() {
	local candidates confirmed
	candidates=$(cat)
	# shellcheck disable=SC2016 # apt expands this
	confirmed=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian')
	grep -m1 -xF "$confirmed" <<<"$candidates" || head -n 1 <<<"$candidates"
}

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
