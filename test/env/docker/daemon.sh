# shellcheck shell=bash
# Starts dockerd on the test environment's containerd.

# init-path and userland-proxy-path keep dockerd from using the helpers of the machine's Docker. Checkpoints need "experimental".
write_docker_settings() {
	cat <<-JSON
		{
		  "containerd": "/run/containerd/containerd.sock",
		  "experimental": true,
		  "init-path": "$(command -v docker-init)",
		  "userland-proxy-path": "$(command -v docker-proxy)",
		  "runtimes": {"agentvm": {"runtimeType": "io.containerd.agentvm.v2"}}
		}
	JSON
}

# The caller's variables and ~/.docker could point the client at another daemon, or at other plugins.
configure_docker_client() {
	unset DOCKER_{HOST,CONTEXT,API_VERSION,TLS,TLS_VERIFY,CERT_PATH,DRIVER,TMPDIR}
	export DOCKER_CONFIG=$AGENTVM_ENV_DIR/docker
	mkdir -p "$DOCKER_CONFIG/cli-plugins"
	ln -s "$(command -v docker-compose)" "$DOCKER_CONFIG/cli-plugins/"
}

start_docker() {
	write_docker_settings >/etc/docker/daemon.json
	configure_docker_client
	# If dockerd has to turn forwarding on itself, it also drops all forwarded traffic that is not Docker's.
	echo 1 >/proc/sys/net/ipv4/ip_forward
	restart-dockerd
}
