# shellcheck shell=bash disable=SC2154 # scripts/lib.sh sets the variables
# Gives the environment private copies of the directories that its daemons write to, without creating anything on the machine.

# These directories get an overlay, so that missing mount points can be created inside them.
overlaid=(/etc /opt /var/lib)
# These start out empty, on the environment's disk.
private=(/tmp /etc/{agentvm,cni,containerd,docker,nerdctl} /opt/cni /var/lib/{agentvm,cni,containerd,docker,kubelet,nerdctl} /var/log)
disk_mount=/run/agentvm-env/disk

declare -A held

# hold PATH keeps a reference to a path that our mounts are about to hide, and reveal PATH makes it visible again.
hold() {
	local fd
	[[ -z ${held[$1]:-} && (-d $1 || -f $1) ]] || return 0
	exec {fd}<"$1"
	held[$1]=$fd
}

reveal() {
	local fd=${held[$1]:-}
	[ -n "$fd" ] || return 0
	[ -e "$1" ] || mkdir -p "$1"
	mount --no-canonicalize --rbind "/proc/self/fd/$fd" "$1"
	exec {fd}<&-
	unset 'held[$1]'
}

# below PATH DIR... succeeds if PATH is strictly inside one of the directories.
below() {
	local dir
	for dir in "${@:2}"; do
		[[ $1 != "$dir"/* ]] || return 0
	done
	return 1
}

# mount_disk DISK, where DISK is a block device or a file. Nothing on it has to survive a crash.
mount_disk() {
	mkdir -p "$disk_mount"
	mount -t ext4 -o nobarrier,noinit_itable "$1" "$disk_mount"
}

# mount_disk_copy FILE. The copy has no name, so it disappears with the mount however the run ends.
mount_disk_copy() {
	local copy fd
	copy=$(mktemp "$1.XXXXXX")
	exec {fd}<>"$copy"
	rm "$copy"
	cp --sparse=always "$1" "/proc/self/fd/$fd"
	mkdir -p "$disk_mount"
	mount --no-canonicalize -t ext4 -o loop,nobarrier,noinit_itable "/proc/self/fd/$fd" "$disk_mount"
	exec {fd}<&-
}

# private_mounts mount_disk|mount_disk_copy DISK
private_mounts() {
	local path resolvers submounts=() ours=() workdir
	workdir=$(pwd -P)
	resolvers=$(cat /etc/resolv.conf 2>/dev/null) || resolvers="nameserver 192.0.2.53"
	for path in "$checkout" "$cache" "$workdir"; do
		! below "$path" /run /tmp /dev/shm "${overlaid[@]}" || { hold "$path"; ours+=("$path"); }
	done
	# An overlay shows none of the mounts below its lower directory.
	while read -r _ _ _ _ path _; do
		printf -v path %b "${path//\\/\\0}"
		if below "$path" "${overlaid[@]}" && ! below "$path/" "${private[@]}" "${submounts[@]}" "${ours[@]}" /etc/resolv.conf; then
			hold "$path"
			submounts+=("$path")
		fi
	done </proc/self/mountinfo

	mount -t tmpfs -o mode=755 tmpfs /run
	! below "$cache" /run || reveal "$cache"
	"$@"
	mkdir -p "${overlaid[@]/#/$disk_mount/upper}" "${overlaid[@]/#/$disk_mount/work}" "${private[@]/#/$disk_mount}" /run/lock
	for path in "${overlaid[@]}"; do
		mount -t overlay -o "lowerdir=$path,upperdir=$disk_mount/upper$path,workdir=$disk_mount/work$path,index=off" \
			overlay "$path"
	done
	for path in "${submounts[@]}"; do reveal "$path"; done
	mkdir -p "${private[@]}"
	for path in "${private[@]}"; do
		mount --bind "$disk_mount$path" "$path"
	done
	chmod 1777 /tmp
	mount -t tmpfs tmpfs /dev/shm
	for path in "${ours[@]}"; do reveal "$path"; done

	# resolv.conf may be a symlink into the machine's /run.
	rm -f /etc/resolv.conf
	echo "$resolvers" >/etc/resolv.conf
	# Mounts are shared, as under systemd. The peer groups are new, so nothing propagates to the machine.
	mount --make-rshared /
	cd "$PWD" 2>/dev/null || cd "$workdir" || return
}
