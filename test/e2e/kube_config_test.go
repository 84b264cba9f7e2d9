//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

// reloader prints the ConfigMap's key "a" whenever inotify reports a change, as a program that reloads its settings would.
// Meanwhile it watches for a moment at which "a" and "b" come from different versions.
const reloader = `
import ctypes, os, select
libc = ctypes.CDLL(None)
events = libc.inotify_init()
IN_MOVED_TO = 0x80
assert libc.inotify_add_watch(events, b"/config", IN_MOVED_TO) > 0
def read(key):
    try:
        return open("/config/" + key).read()
    except FileNotFoundError:  # The old version can go in the middle of a lookup.
        return open("/config/" + key).read()
print("loaded", read("a"), flush=True)
while True:
    if select.select([events], [], [], 0.005)[0] and b"..data\0" in os.read(events, 4096):
        print("loaded", read("a"), flush=True)
    first, other, again = read("a"), read("b"), read("a")
    if first == again != other:
        print("mixed", first, other, flush=True)
`

func configMap(name string, data object) object {
	return object{"kind": "ConfigMap", "metadata": object{"name": name}, "data": data}
}

func TestKubeConfigVolumesFollowTheNode(t *testing.T) {
	needsCluster(t)
	likeRunc(t, func(r *rig) {
		name := newID()
		password := func(value string) object {
			return object{"kind": "Secret", "metadata": object{"name": name}, "stringData": object{"password": value}}
		}
		r.apply(configMap(name, object{"a": "0", "b": "0", "dropped": "", "reloader.py": reloader}), password("old"))
		p := r.pod(fmt.Sprintf(`
			restartPolicy: Never
			volumes:
			- {name: config, configMap: {name: %[1]s}}
			- {name: secret, secret: {secretName: %[1]s, defaultMode: 0o400}}
			- name: projected
			  projected:
			    sources:
			    - serviceAccountToken: {path: token}
			    - secret: {name: %[1]s, items: [{key: password, path: deep/password}]}
			    - downwardAPI: {items: [{path: name, fieldRef: {fieldPath: metadata.name}}]}
			containers:
			- name: reloader
			  image: %[2]s
			  script: exec python3 -IS /reloader.py
			  volumeMounts: [{name: config, mountPath: /config}, {name: config, mountPath: /reloader.py, subPath: reloader.py}]
			- name: reader
			  volumeMounts:
			  - {name: config, mountPath: /config}
			  - {name: config, mountPath: /fixed, subPath: a}
			  - {name: secret, mountPath: /secret}
			  - {name: projected, mountPath: /projected}`, name, python)).ready()
		config, projected := p.onNode("configmap", "config"), p.onNode("projected", "projected")
		p.until("the reloader watches", func() bool { return p.log("reloader") != "" })
		r.equal("the first versions", p.sh("reader", `
			ls /config | xargs; stat -Lc %a /secret/password; touch /secret/no 2>&1 | grep -o Read-only
			awk 1 /secret/password /projected/deep/password /projected/name /projected/token`),
			"a b dropped reloader.py\n400\nRead-only\nold\nold\n"+p.name+"\n"+read(projected+"/token"))

		for _, version := range []string{"1", "2", "3"} {
			r.apply(configMap(name, object{"a": version, "b": version, "reloader.py": reloader}), password("new"))
			r.within(20*time.Second, "the node has version "+version, func() bool { return read(config+"/a") == version })
			r.within(2*time.Second, "the reloader has version "+version, func() bool { return strings.Contains(p.log("reloader"), "loaded "+version) })
		}
		r.equal("the reloader's log", p.log("reloader"), "loaded 0\nloaded 1\nloaded 2\nloaded 3")
		r.equal("the reloader's end", p.status("reloader").ended(), (*termination)(nil))
		r.equal("the last versions", p.sh("reader", "ls /config | xargs; awk 1 /config/b /fixed /secret/password /projected/deep/password"),
			"a b reloader.py\n3\n0\nnew\nnew")
	})
}

// The shortest life of a token is ten minutes, and the kubelet replaces it after eight.
func TestLongKubeRotatedTokenReachesTheGuest(t *testing.T) {
	takesMinutes(t)
	needsCluster(t)
	r := onAgentvm(t)
	p := r.pod(`
		volumes: [{name: token, projected: {sources: [serviceAccountToken: {path: token, expirationSeconds: 600}]}}]
		containers: [{name: main, volumeMounts: [{name: token, mountPath: /projected}]}]`).ready()
	file := p.onNode("projected", "token") + "/token"
	first := read(file)
	r.equal("the first token", p.sh("main", "cat /projected/token"), first)
	r.within(10*time.Minute, "the node has another token", func() bool { now := read(file); return now != first && now != "" })
	r.within(2*time.Second, "the guest has it", func() bool { return p.sh("main", "cat /projected/token") == read(file) })
}
