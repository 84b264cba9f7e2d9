# shellcheck shell=bash
# Gives a test environment a cgroup tree of its own, on cgroup v1 and v2 alike.

unified_only() { [ -e /sys/fs/cgroup/cgroup.controllers ]; }

# cgroup_paths NAME prints where the environment's cgroup goes in each hierarchy. On v1 that is below our own, so that
# the caller's limits hold. On v2 a cgroup with processes cannot hand controllers down, so it is at the top.
cgroup_paths() {
	local controllers own hierarchy
	if unified_only; then
		echo "/sys/fs/cgroup/$1"
		return
	fi
	while IFS=: read -r _ controllers own; do
		controllers=${controllers#name=}
		hierarchy=/sys/fs/cgroup/${controllers:-unified}
		[ -d "$hierarchy" ] || continue
		# In a container, the top of the mount may be our own cgroup already.
		[ -d "$hierarchy$own" ] || own=
		echo "$hierarchy${own%/}/$1"
	done </proc/self/cgroup
}

delegate_controllers() {
	local controller controllers
	read -ra controllers <"$1/cgroup.controllers"
	for controller in "${controllers[@]}"; do
		echo "+$controller" 2>/dev/null >"$1/cgroup.subtree_control" || say "cannot use the $controller cgroup controller"
	done
}

join_cgroups() {
	local cgroup file
	! unified_only || delegate_controllers /sys/fs/cgroup
	mkdir "$@"
	for cgroup; do
		for file in cpuset.cpus cpuset.mems; do
			unified_only || [ ! -e "$cgroup/$file" ] || echo "$(<"$cgroup/../$file")" >"$cgroup/$file"
		done
		echo 0 >"$cgroup/cgroup.procs"
	done
}

# mount_sys replaces /sys with the one of our network namespace, and of our cgroup namespace below it.
mount_sys() {
	local type options target hierarchies controller
	if unified_only; then
		umount -R -l /sys
		mount -t sysfs sysfs /sys
		mount -t cgroup2 cgroup2 /sys/fs/cgroup
		delegate_controllers /sys/fs/cgroup
		return
	fi
	hierarchies=$(findmnt -rn -t cgroup,cgroup2 -o FSTYPE,FS-OPTIONS,TARGET | grep ' /sys/fs/cgroup/[^/]*$' | sort -u)
	umount -R -l /sys
	mount -t sysfs sysfs /sys
	mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
	while read -r type options target; do
		mkdir "$target"
		mount -t "$type" -o "$options" "$type" "$target"
		[[ $target == *,* ]] || continue
		target=${target##*/}
		for controller in ${target//,/ }; do
			ln -s "$target" "/sys/fs/cgroup/$controller"
		done
	done <<<"$hierarchies"
}

# A process that cgroup v1 has frozen does not even die of SIGKILL.
thaw_cgroups() {
	find "$@" -name freezer.state -exec sh -c 'for state; do echo THAWED >"$state"; done' - {} + 2>/dev/null || true
}
