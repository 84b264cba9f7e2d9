//go:build e2e

package e2e

import (
	"os"
	"testing"
)

func TestLiveFolderUnderNerdctl(t *testing.T) {
	likeRunc(t, func(r *rig) { shareAFolder(r, "nerdctl", r.runtime) })
}

func TestDockerLiveFolder(t *testing.T) {
	likeRunc(needsDocker(t), func(r *rig) { shareAFolder(r, "docker", r.dockerRuntime()) })
}

// shareAFolder checks each guarantee of live folders once, through a client's commands.
func shareAFolder(r *rig, client, runtime string) {
	f := r.folder()
	r.write(f.dir+"/src/file", "old")
	start := func() (string, *user) {
		name := newID()
		r.undo(client, "rm", "--force", name)
		r.must(client, "run", "--detach", "--name", name, "--runtime", runtime, "--network", "none",
			"-v", f.dir+":/w", "-v", beside("fileprobe")+":/fileprobe:ro", "-w", "/w", busybox, "sleep", "100000")
		return name, r.userOf(name, r.command(client, "exec", "-i", name, "/fileprobe"))
	}
	first, a := start()
	_, b := start()
	host := f.onHost()

	a.does("open lock lock rw; flock lock w; lock lock w 0 1; open log log rw; append log a -> 1; grant log access 33")
	b.does("open lock lock rw; flock lock r -> EAGAIN; open f src/file r; watch src; open log log rw; append log b -> 2")
	host.does("open lock lock rw; lock lock r 0 0 -> EAGAIN")
	r.equal("the statx", b.ask("statx log"), host.ask("statx log"))
	r.check(os.Rename(r.write(f.dir+"/draft", "new"), f.dir+"/src/file"))
	b.does(`events 1 -> to:src/file; read f -> "old"`)
	b.begin("wait-flock lock w")
	r.must(client, "kill", first)
	r.equal("the waiter's answer", b.answer(), "ok")
}
