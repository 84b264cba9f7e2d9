//go:build e2e

package e2e

import (
	"strings"
	"testing"

	"github.com/agentvm/agentvm/test/e2e/world"
)

func TestKubeServicesAndClusterDNS(t *testing.T) {
	needsCluster(t)
	likeRunc(t, func(r *rig) {
		r.startWorld()
		server, client := r.pod("containers: [{name: main, script: '"+serveInside+"'}]"), r.pod(idlePod)
		r.apply(object{"kind": "Service", "metadata": object{"name": "web"},
			"spec": object{"selector": object{"app": server.name}, "ports": []object{{"port": 8000, "targetPort": 80}}}})
		address := server.ready().field(".status.podIP")
		client.ready().until("kube-proxy routes the Service", func() bool { return strings.Contains(r.must("iptables-save"), "--to-destination "+address+":80") })

		r.equal("what the client gets", client.sh("main", `
			for host in web:8000 web.default.svc.cluster.local:8000 `+address+` web.test/whoami; do wget -qO- http://$host; done
			nc kubernetes.default 443 </dev/null && echo the API server`), "inside\ninside\ninside\n"+world.Node+"\nthe API server")
		r.equal("what the server gets from its own Service", server.sh("main", "wget -qO- http://web:8000"), "inside")
		r.equal("whether the client reaches the node itself",
			client.sh("main", "nc "+client.field(".status.hostIP")+" 6443 </dev/null 2>/dev/null && echo yes || :") == "yes", r.runtime == runc)
	})
}

func TestKubePodSelectsAPolicyOfItsNamespace(t *testing.T) {
	needsCluster(t)
	r := onAgentvm(t)
	w := r.startWorld()
	name := r.policy("allow: [ok.test, narrowed.test]\nnamespaces: [default]")
	p := r.pod(idlePod, "io.agentvm.policy="+name, "io.agentvm.allow=ok.test,other.test").ready()
	r.equal("the hosts that answer", p.sh("main", `
		for host in ok.test narrowed.test other.test `+world.Bad+`; do
			! wget -qO /dev/null http://$host/whoami 2>/dev/null || echo $host
		done`), "ok.test")
	if arrived := w.Arrivals(); strings.Contains(arrived, "narrowed") || strings.Contains(arrived, "other") || strings.Contains(arrived, world.Bad) {
		r.Errorf("something denied has left the node:\n%s", arrived)
	}
	r.equal("the policy that agentvm ls shows", r.sandbox(p.name).Policy, name)
	r.contains("the denials", r.denials(p.name), "narrowed.test", "other.test", world.Bad)
}

func TestKubeRefusalsAreThePodsEvents(t *testing.T) {
	needsCluster(t)
	r := onAgentvm(t)
	foreign := r.policy("allow: [ok.test]\nnamespaces: [agents]")
	for reason, p := range map[string]*pod{
		"may not select the policy":                 r.pod(idlePod, "io.agentvm.policy="+foreign),
		"open_namespaces":                           r.pod(idlePod, "io.agentvm.policy=open"),
		"the nearest":                               r.pod(idlePod, "io.agentvm.polcy=none"),
		"the host network is not available in a VM": r.pod("hostNetwork: true\n" + idlePod),
	} {
		p.refused(reason)
	}
}
