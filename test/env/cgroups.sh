# shellcheck shell=bash
# Gives a test environment a cgroup tree of its own, on cgroup v1 and v2 alike.

unified_only() { [ -e /sys/fs/cgroup/cgroup.controllers ]; }

# cgroup_paths NAME prints the path of the environment's cgroup in each hierarchy. On v1 it is below the caller's cgroup, so that
# the caller's limits apply. On v2 it is at the top, because a cgroup that contains processes cannot delegate controllers.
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
		# In a container, the root of the mount may already be the caller's cgroup.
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

# mount_sys mounts a new /sys for our network namespace, and below it the cgroup hierarchies of our cgroup namespace.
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

# thaw_cgroups is needed before a kill, because a process that cgroup v1 has frozen does not die even of SIGKILL.
thaw_cgroups() {
	find "$@" -name freezer.state -exec sh -c 'for state; do echo THAWED >"$state"; done' - {} + 2>/dev/null || true
}
