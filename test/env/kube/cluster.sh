# shellcheck shell=bash disable=SC2154 # test/env/init and daemons.sh set the variables
# A Kubernetes cluster of one node. Each daemon logs to $AGENTVM_ENV_DIR/NAME.log.

node_address=10.250.0.1
service_cidr=10.96.0.0/16
cluster_dns=10.96.0.10
# The cluster's DNS forwards outside names to the mock in test/e2e/world, if a test has started the mock.
outside_dns=198.51.100.53

# daemon NAME COMMAND [ARG...]
daemon() {
	(cd / && exec setsid "${@:2}") >"$AGENTVM_ENV_DIR/$1.log" 2>&1 &
	echo $! >"$AGENTVM_ENV_DIR/$1.pid"
	disown
}

start_cluster() {
	local dir=$AGENTVM_ENV_DIR/kube
	mkdir -p "$dir"
	export KUBECONFIG=$dir/kubeconfig KUBECACHEDIR=$dir/cache KUBERC=off
	ip address add $node_address/32 dev lo
	start_api_server "$dir"
	daemon kube-controller-manager kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
		--root-ca-file "$dir/apiserver.crt" --service-account-private-key-file "$dir/accounts.key" \
		--flex-volume-plugin-dir "$dir/volume-plugins" --node-monitor-grace-period 24h
	daemon kube-scheduler kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
	start_kubelet "$dir"
	start_services "$dir"
	kubectl create --validate=false -f "$checkout/deploy/runtimeclass.yaml" >/dev/null
	# Under emulation a pod needs more memory, because QEMU also caches translated code.
	[ "$emulated" = 0 ] || kubectl patch runtimeclass agentvm --patch '{"overhead": {"podFixed": {"memory": "512Mi"}}}' >/dev/null
	await kubelet "make the node ready" node_is_ready
	await kube-controller-manager "prepare the default namespace" kubectl get serviceaccount/default configmap/kube-root-ca.crt
	await kube-proxy "route the cluster's DNS" sh -c "iptables-save -t nat | grep -q 'to-destination $node_address:53'"
	await coredns "become ready" curl --fail --silent --noproxy '*' http://127.0.0.1:8181/ready
}

# The controller manager takes a taint off the node some time after the kubelet says that it is ready.
node_is_ready() {
	[ "$(kubectl get node node -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}{.spec.taints}')" = True ]
}

# Every client is the administrator, with one token. The API server makes its own certificate.
start_api_server() {
	local token
	token=$(openssl rand -hex 16)
	echo "$token,admin,admin,system:masters" >"$1/tokens.csv"
	openssl ecparam -name prime256v1 -genkey -noout -out "$1/accounts.key"
	cat >"$KUBECONFIG" <<-YAML
		apiVersion: v1
		kind: Config
		clusters: [{name: test, cluster: {server: "https://$node_address:6443", certificate-authority: $1/apiserver.crt}}]
		users: [{name: admin, user: {token: "$token"}}]
		contexts: [{name: test, context: {cluster: test, user: admin}}]
		current-context: test
	YAML
	daemon etcd env ETCD_UNSUPPORTED_ARCH="$host_arch" etcd --data-dir "$1/etcd" --logger zap \
		--listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380
	# The watch cache needs a newer etcd than conda-forge has.
	daemon kube-apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 --watch-cache=false --cert-dir "$1" \
		--advertise-address $node_address --service-cluster-ip-range $service_cidr \
		--token-auth-file "$1/tokens.csv" --authorization-mode RBAC --allow-privileged \
		--service-account-issuer https://kubernetes.default.svc --service-account-key-file "$1/accounts.key" \
		--service-account-signing-key-file "$1/accounts.key" --kubelet-preferred-address-types InternalIP
	await kube-apiserver "become ready" curl --fail --silent --show-error --noproxy '*' --cacert "$1/apiserver.crt" \
		--header "Authorization: Bearer $token" https://$node_address:6443/readyz
}

start_kubelet() {
	cat "$checkout/test/env/kube/kubelet.yaml" - >"$1/kubelet.yaml" <<-YAML
		clusterDNS: [$cluster_dns]
		volumePluginDir: $1/volume-plugins
		runtimeRequestTimeout: $((AGENTVM_DEADLINE_FACTOR * 2))m
	YAML
	daemon kubelet unshare --mount --propagation unchanged "$checkout/test/env/kube/hide-sysctls" "$1/sysctls" \
		kubelet --config "$1/kubelet.yaml" --kubeconfig "$KUBECONFIG" --hostname-override node --node-ip $node_address \
		--node-labels io.agentvm.ready=true
}

# CoreDNS runs on the node, behind its usual Service.
start_services() {
	# The size of the conntrack table is a machine-wide setting, so kube-proxy must not change it.
	daemon kube-proxy kube-proxy --kubeconfig "$KUBECONFIG" --hostname-override node --proxy-mode iptables \
		--cluster-cidr "$pod_cidr" --conntrack-max-per-core 0 --oom-score-adj 0 --iptables-min-sync-period 0
	cat >"$1/Corefile" <<-CONF
		. {
		  bind $node_address
		  errors
		  ready 127.0.0.1:8181
		  kubernetes cluster.local {
		    kubeconfig $KUBECONFIG test
		  }
		  forward . $outside_dns
		}
	CONF
	daemon coredns coredns -conf "$1/Corefile"
	kubectl create --validate=false -f - >/dev/null <<-YAML
		apiVersion: v1
		kind: Service
		metadata: {name: kube-dns, namespace: kube-system}
		spec:
		  clusterIP: $cluster_dns
		  ports: [{name: udp, port: 53, protocol: UDP}, {name: tcp, port: 53}]
		---
		apiVersion: discovery.k8s.io/v1
		kind: EndpointSlice
		metadata: {name: kube-dns, namespace: kube-system, labels: {kubernetes.io/service-name: kube-dns}}
		addressType: IPv4
		endpoints: [{addresses: [$node_address]}]
		ports: [{name: udp, port: 53, protocol: UDP}, {name: tcp, port: 53}]
	YAML
}
