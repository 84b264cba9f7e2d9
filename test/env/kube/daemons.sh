# shellcheck shell=bash disable=SC2154 # scripts/lib.sh sets the variables
# Turns on containerd's CRI plugin, and for --kube starts a cluster on it.
# shellcheck source=test/env/kube/cluster.sh
. "$checkout/test/env/kube/cluster.sh"

pod_cidr=10.244.0.0/24

configure_kube() {
	sed -i '/^disabled_plugins/,/^]/d' /etc/containerd/config.toml
	cat "$checkout/test/env/kube/cri.toml" >>/etc/containerd/config.toml
	cat >/etc/crictl.yaml <<-YAML
		runtime-endpoint: unix:///run/containerd/containerd.sock
		image-endpoint: unix:///run/containerd/containerd.sock
		timeout: $((30 * AGENTVM_DEADLINE_FACTOR))
	YAML
	mkdir -p /etc/cni/pods.d
	cat >/etc/cni/pods.d/10-pods.conflist <<-JSON
		{"cniVersion": "1.0.0", "name": "pods", "plugins": [
		  {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "ipMasq": true, "hairpinMode": true,
		   "ipam": {"type": "host-local", "ranges": [[{"subnet": "$pod_cidr"}]]}},
		  {"type": "portmap", "capabilities": {"portMappings": true}},
		  {"type": "agentvm-egress", "capabilities": {"io.kubernetes.cri.pod-annotations": true}}
		]}
	JSON
	unset {CONTAINER_RUNTIME,IMAGE_SERVICE}_ENDPOINT CRI_CONFIG_FILE
	[ "$AGENTVM_KUBE" = cri ] || echo "cluster_cidrs = [\"$pod_cidr\", \"$service_cidr\"]" >>/etc/agentvm/config.toml
}

start_kube() {
	await containerd "serve CRI" crictl pods
	[ "$AGENTVM_KUBE" = cri ] || start_cluster
}

# await DAEMON WHAT COMMAND [ARG...] repeats a command until it succeeds. DAEMON has a log and a PID file.
await() {
	local output files=$AGENTVM_ENV_DIR/$1 deadline=$((SECONDS + 60 * AGENTVM_DEADLINE_FACTOR))
	until output=$("${@:3}" 2>&1); do
		if [ $SECONDS -ge $deadline ] || [ ! -e "/proc/$(<"$files.pid")" ]; then
			say "$1 did not $2: $output"
			die "its log ends:"$'\n'"$(tail -n 20 "$files.log")"
		fi
		sleep "$((AGENTVM_DEADLINE_FACTOR * 100))e-3"
	done
}
