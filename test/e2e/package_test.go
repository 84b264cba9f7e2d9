//go:build e2e

package e2e

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	goruntime "runtime"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	sdk "github.com/agentvm/agentvm/pkg/agentvm"
	"github.com/agentvm/agentvm/test/e2e/world"
)

// packageRig uses package agentvm inside the test's own process.
type packageRig struct {
	*rig
	*sdk.Runtime
}

func (r *rig) exportImage(name string) string {
	archive := r.TempDir() + "/image.tar"
	// Without --local, ctr sometimes exits successfully before it has written the end of the archive.
	r.must("ctr", "images", "export", "--local", archive, name)
	return archive
}

func onPackage(t *testing.T) packageRig {
	r := onAgentvm(t)
	runtime, err := sdk.Open(sdk.Options{Resolvers: []string{world.Resolver}, MaxOutput: 1 << 20, MaxCopy: 4 << 20})
	r.check(err)
	r.Cleanup(func() {
		r.check(runtime.Close())
		r.equal("the number of owners", countEntries(stateDir+"/owners"), 0)
	})
	_, err = runtime.Load(r.ctx, strings.NewReader(read(r.exportImage(busybox))))
	r.check(err)
	return packageRig{r, runtime}
}

func (r packageRig) boot(config sdk.Config) *sdk.Sandbox {
	r.Helper()
	config.Image = busybox
	s, err := r.Start(r.ctx, config)
	r.check(err)
	return s
}

func (r packageRig) output(cmd *sdk.Cmd) string {
	r.Helper()
	output, err := cmd.CombinedOutput()
	if err != nil {
		r.Fatalf("%s: %v\n%s", cmd.Args, err, output)
	}
	return strings.TrimSpace(string(output))
}

func (r packageRig) sh(s *sdk.Sandbox, script string) string {
	r.Helper()
	return r.output(s.Command(r.ctx, "sh", "-ec", script))
}

func (r packageRig) is(what string, err, want error) {
	r.Helper()
	if !errors.Is(err, want) {
		r.Errorf("%s fails with %v, want %v", what, err, want)
	}
}

func (r packageRig) exitCode(err error) int {
	r.Helper()
	exit, ok := errors.AsType[*sdk.ExitError](err)
	if !ok {
		r.Fatalf("the error %v is not an exit status", err)
	}
	return exit.Code
}

// begin starts a command, and waits for its first line.
func (r packageRig) begin(cmd *sdk.Cmd) *buffer {
	r.Helper()
	output := &buffer{}
	cmd.Stdout = output
	r.check(cmd.Start())
	r.within(10*time.Second, "the command has printed a line", func() bool { return strings.Contains(output.String(), "\n") })
	return output
}

// exitUnread runs a command that exits with status 0 while its output is still pending. The result reads the output, and waits.
func (r packageRig) exitUnread(s *sdk.Sandbox) (wait func() error) {
	r.Helper()
	output, w := io.Pipe()
	r.Cleanup(func() { _ = output.Close() })
	cmd := s.Command(r.ctx, "sh", "-c", "head -c 160000 /dev/zero; touch /dev/shm/written")
	cmd.Stdout = w
	r.check(cmd.Start())
	r.sh(s, "timeout 20 sh -c 'until [ -e /dev/shm/written ]; do sleep 0.1; done'; sleep 0.5")
	return func() error {
		go io.Copy(io.Discard, output) //nolint:errcheck // The clean-up ends it.
		return cmd.Wait()
	}
}

func TestPackageCommands(t *testing.T) {
	r := onPackage(t)
	s := r.boot(sdk.Config{NoNetwork: true, User: "1000:1001", Dir: "/made/up", Env: []string{"A=sandbox", "B=sandbox"}})
	r.equal("the defaults", r.sh(s, "id -u; id -g; pwd; touch mine; echo $A >/dev/stdout; ls /sys/class/net; cat"), "1000\n1001\n/made/up\nsandbox\nlo")

	cmd := s.Command(r.ctx, "sh", "-c", "id -u; pwd; echo $A $B; wc -c; echo problem >&2; exit 3")
	cmd.User, cmd.Dir, cmd.Env, cmd.Stdin = "0", "..", []string{"B=command"}, strings.NewReader(strings.Repeat("x", 1<<20))
	output, err := cmd.Output()
	r.equal("the status", r.exitCode(err), 3)
	r.equal("the outputs", string(output)+string(err.(*sdk.ExitError).Stderr), "0\n/made\nsandbox command\n1048576\nproblem\n")
	r.equal("the status of a missing program", r.exitCode(s.Command(r.ctx, "missing").Run()), 127)

	output, err = s.Command(r.ctx, "yes").Output()
	r.is("endless output", err, sdk.ErrTooLarge)
	r.equal("the output that is kept", len(output), 1<<20)
	cmd = s.Command(r.ctx, "cat")
	cmd.Stdin = iotest.ErrReader(iotest.ErrTimeout)
	r.is("a command whose input breaks", cmd.Run(), iotest.ErrTimeout)

	cmd = s.Command(r.ctx, "sh", "-c", "trap 'exit 7' TERM; echo ready; while sleep 0.1; do :; done")
	r.begin(cmd)
	r.check(cmd.Signal(syscall.SIGTERM))
	r.equal("the status after a signal", r.exitCode(cmd.Wait()), 7)

	ctx, cancel := context.WithCancel(r.ctx)
	cmd = s.Command(ctx, "sh", "-c", "(setsid sleep 1000 &); kill -STOP $PPID; echo ready; sleep 1000 | cat")
	cmd.User = "0"
	r.begin(cmd)
	r.is("SIGSTOP", cmd.Signal(syscall.SIGSTOP), errors.ErrUnsupported)
	cancel()
	r.is("a cancelled command", cmd.Wait(), context.Canceled)
	r.equal("what it has left", r.sh(s, "pidof sleep || true"), "")
	r.equal("the status of a killed command", r.exitCode(s.Command(r.ctx, "sh", "-c", "kill -9 $$").Run()), 137)

	keys, keyboard := io.Pipe()
	defer keyboard.Close() //nolint:errcheck // It never fails.
	cmd = s.Command(r.ctx, "sh", "-c", "stty size; read line; stty size")
	cmd.Stdin, cmd.Terminal = keys, &sdk.TerminalSize{Columns: 100, Rows: 30}
	screen := r.begin(cmd)
	r.check(cmd.Resize(sdk.TerminalSize{Columns: 120, Rows: 40}))
	_, err = io.WriteString(keyboard, "\n")
	r.check(errors.Join(err, cmd.Wait()))
	r.equal("the terminal", screen.String(), "30 100\r\n\r\n40 120\r\n")

	cmd = s.Command(r.ctx, "sh", "-c", "echo ready; sleep 1000")
	r.begin(cmd)
	unread := r.exitUnread(s)
	r.check(errors.Join(s.Close(), s.Close()))
	r.is("a command whose output Close has cut short", unread(), sdk.ErrClosed)
	r.is("a command during Close", cmd.Wait(), sdk.ErrClosed)
	r.is("a command after Close", s.Command(r.ctx, "true").Run(), sdk.ErrClosed)
	_, err = s.Fork(r.ctx)
	r.is("a fork after Close", err, sdk.ErrClosed)
}

func TestPackageCopiesAndMounts(t *testing.T) {
	r := onPackage(t)
	project, shared, out := r.TempDir(), r.TempDir(), r.TempDir()
	r.write(project+"/src/main", strings.Repeat("x", 1<<20))
	r.check(errors.Join(os.Symlink("src/main", project+"/link"), os.Chmod(shared, 0o777)))
	s := r.boot(sdk.Config{NoNetwork: true, User: "1000", Dir: "/work", Mounts: []sdk.Mount{
		{Source: project, Target: "/project", ReadOnly: true}, {Source: shared, Target: "/shared"},
	}})
	r.check(errors.Join(s.CopyIn(r.ctx, project, "copy"), s.CopyIn(r.ctx, project+"/link", "/etc/new/file")))
	r.equal("the copies", r.sh(s, `cmp copy/link /project/src/main; cmp /etc/new/file copy/link; stat -c %u copy copy/src/main
		echo live >/shared/note; ! touch /project/new 2>/dev/null || echo writable
		echo result >copy/src/result; chmod 4755 copy/src/result; ln -s /etc/passwd copy/outer; truncate -s 1G huge`), "1000\n1000")
	r.equal("the shared file", read(shared+"/note"), "live\n")

	r.check(errors.Join(s.CopyOut(r.ctx, "copy", out+"/tree"), s.CopyOut(r.ctx, "/work/copy/src/result", out+"/file")))
	r.equal("what came out", fmt.Sprint(len(read(out+"/tree/link")), read(out+"/tree/src/result"), read(out+"/file")), "1048576result\nresult\n")
	r.equal("the link that leads out", link(out+"/tree/outer"), "")
	r.equal("a setuid file", r.must("find", out, "-perm", "/6000"), "")
	r.is("a copy beyond the limit", s.CopyOut(r.ctx, "huge", out+"/huge"), sdk.ErrTooLarge)
	r.is("a copy of a missing file", s.CopyOut(r.ctx, "missing", out+"/missing"), fs.ErrNotExist)
	r.equal("the number of files on the host", countEntries(out), 2)
	r.contains("a copy to a read-only mount", fmt.Sprint(s.CopyIn(r.ctx, project, "/project/inner")), "read-only")

	// A fork gets the directory that its parent has, even if the guest has put a link at the source's path.
	r.write(shared+"/cache/kept", "")
	s = r.boot(sdk.Config{NoNetwork: true, Mounts: []sdk.Mount{{Source: shared, Target: "/work"}, {Source: shared + "/cache", Target: "/cache"}}})
	r.sh(s, "mv /work/cache /work/moved; ln -s "+project+" /work/cache")
	fork, err := s.Fork(r.ctx)
	r.check(err)
	r.equal("the fork's mount", r.sh(fork, "ls /cache"), "kept")
}

func TestPackagePolicySuspendAndFork(t *testing.T) {
	r := onPackage(t)
	r.startWorld()
	shared := r.TempDir()
	s := r.boot(sdk.Config{
		Name: "parent", Policy: r.policy(`allow: ["*.ok.test"]`), Allow: []string{"a.ok.test"}, Labels: map[string]string{"team": "blue"},
		Mounts: []sdk.Mount{{Source: shared, Target: "/shared"}},
	})
	const fetch = "for host in a.ok.test b.ok.test; do wget -qO- http://$host/ 2>/dev/null || printf denied; echo; done | xargs"
	r.equal("the answers", r.sh(s, fetch), "hello denied")
	r.contains("the denials", r.denials("parent"), "b.ok.test")

	r.sh(s, "echo disk >/file; echo memory >/dev/shm/note")
	requests, send := io.Pipe()
	defer send.Close() //nolint:errcheck // It never fails.
	replies, output := io.Pipe()
	server := s.Command(r.ctx, "cat")
	server.Stdin, server.Stdout = requests, output
	r.check(server.Start())
	r.check(s.Suspend(r.ctx))
	r.equal("the status", r.sandbox("parent").Status, "suspended")
	r.check(s.Resume(r.ctx))
	r.equal("the status", r.sandbox("parent").Status, "running")

	// Neither a fork nor a running sandbox needs the image's name, and a fork does not escape the operator's policy.
	r.check(r.RemoveImage(busybox))
	r.must("agentvm", "policy", "set", "parent", "none")
	fork, err := s.Fork(r.ctx)
	r.check(err)
	r.equal("the fork's policy", r.sandbox("parent-1").Policy, "none")
	r.equal("the templates", r.must("sh", "-c", "ls -A "+stateDir+"/saved/_ | grep -c "+fork.ID()+" || true"), "0")
	r.check(fork.SetPolicy(r.ctx, "public"))
	r.equal("the fork", r.sh(fork, "cat /file /dev/shm/note; pidof cat | wc -w; echo fork | tee /file >/shared/note; "+fetch), "disk\nmemory\n1\nhello denied")
	r.equal("the parent", r.sh(s, "cat /file /shared/note; "+fetch), "disk\nfork\ndenied denied")
	_, err = io.WriteString(send, "still there\n")
	r.check(err)
	reply, _ := bufio.NewReader(replies).ReadString('\n')
	r.equal("the parent's command", reply, "still there\n")

	r.check(s.Close())
	r.must("agentvm", "suspend", "parent-1")
	r.equal("the fork without its parent", r.sh(fork, "cat /file"), "fork")
	r.check(fork.Close())
	r.equal("the layers of the removed image", countEntries(stateDir+"/oci/layers"), 0)
	r.contains("the usage", r.must("agentvm", "usage", "--records", "--json", "parent-1"), fork.ID(), "blue")
}

func TestPackageDefaultsKeepOutTheNodeAndNeighbours(t *testing.T) {
	r := onPackage(t)
	w := r.startWorld()
	server, client := r.boot(sdk.Config{}), r.boot(sdk.Config{})
	address := r.sh(server, `echo page >/index.html; httpd -h / >/dev/null 2>&1; ip -4 -o addr show eth0 | awk '{print $4}' | cut -d/ -f1`)
	fetch := func(s *sdk.Sandbox, host string) string {
		return r.sh(s, fmt.Sprintf("timeout %d wget -qO- http://%s/ 2>/dev/null || echo failed", factor, host))
	}
	r.equal("the server's own view", fetch(server, address), "page")
	r.equal("the neighbour", strings.TrimPrefix(fetch(client, address), "Terminated\n"), "failed")
	r.equal("a private address", fetch(client, world.Private), "failed")
	r.equal("the node", fetch(client, world.Node), "failed")
	r.contains("the denials", r.denials(client.ID()), world.Private, world.Node)
	r.equal("the internet", r.sh(client, "wget -qO- http://any.test/"), "hello")
	r.contains("what arrived", w.Arrivals(), "GET http://any.test/")
	r.equal("the internet with an empty Allow", fetch(r.boot(sdk.Config{Allow: []string{}}), "any.test"), "failed")
}

func TestPackageRefusesBadInputAndReportsAStop(t *testing.T) {
	r := onPackage(t)
	for want, config := range map[string]sdk.Config{
		"needs an image":        {},
		"not an image name":     {Image: "Not An Image"},
		"not a valid name":      {Image: busybox, Name: "../up"},
		"no policy \"missing\"": {Image: busybox, Policy: "missing"},
		"io.agentvm.allow":      {Image: busybox, Allow: []string{"not a host"}},
		"no such file":          {Image: busybox, Mounts: []sdk.Mount{{Source: "/missing", Target: "/data"}}},
		"unable to find user":   {Image: busybox, User: "missing", NoNetwork: true},
	} {
		_, err := r.Start(r.ctx, config)
		r.contains("the error", fmt.Sprint(err), want)
	}
	r.is("the removal of a missing image", r.RemoveImage("missing"), sdk.ErrNoImage)

	s := r.boot(sdk.Config{NoNetwork: true})
	cmd := s.Command(r.ctx, "sh", "-c", "echo ready; sleep 1000")
	r.begin(cmd)
	unread := r.exitUnread(s)
	r.sigkill(r.sandbox(s.ID()).VMMPID)
	r.is("a command whose VM dies", cmd.Wait(), sdk.ErrStopped)
	r.is("a command whose output is lost with its VM", unread(), sdk.ErrStopped)
	r.is("a suspend after that", s.Suspend(r.ctx), sdk.ErrStopped)

	// Close cancels a start, and leaves nothing of it.
	started := make(chan error)
	go func() {
		_, err := r.Start(r.ctx, sdk.Config{Image: busybox})
		started <- err
	}()
	r.within(10*time.Second, "the start has begun", func() bool { return countEntries(stateDir+"/jails") == 2 })
	r.check(r.Close())
	r.is("a start during Close", <-started, sdk.ErrClosed)
	_, err := r.Images()
	r.is("a listing after Close", err, sdk.ErrClosed)
}

func TestLongPackageForksEndAtTheFirstDeadline(t *testing.T) {
	takesMinutes(t)
	r := onPackage(t)
	const lifetime = 25 * time.Second
	s := r.boot(sdk.Config{NoNetwork: true, MaxLifetime: lifetime})
	deadline := time.Now().Add(lifetime)
	for range 2 {
		fork, err := s.Fork(r.ctx)
		r.check(errors.Join(err, s.Close()))
		s = fork
	}
	r.is("a command at the end of the lifetime", s.Command(r.ctx, "sleep", "1000").Run(), sdk.ErrStopped)
	if late := time.Since(deadline); late > limit(500*time.Millisecond) {
		r.Errorf("the second fork has ended %s after the deadline", late)
	}
}

func TestPackageStartsAnImageWithManyLayers(t *testing.T) {
	r := onPackage(t)
	dir := r.TempDir()
	r.must("sh", "-ec", `cd $0; mkdir files
		for i in $(seq 125); do
			echo $i >files/$i; echo $i >files/top; tar cf $i.tar files/$i files/top
			layers="$layers,\"$i.tar\"" ids="$ids,\"sha256:$(sha256sum <$i.tar | cut -c-64)\""
		done
		echo '{"os": "linux", "architecture": "'$1'", "rootfs": {"diff_ids": ['${ids#,}']}}' >config
		echo '[{"Config": "config", "RepoTags": ["deep:1"], "Layers": ['${layers#,}']}]' >manifest.json
		tar cf image *.tar config manifest.json`, dir, goruntime.GOARCH)
	_, err := r.Load(r.ctx, strings.NewReader(read(dir+"/image")))
	r.check(err)
	s, err := r.Start(r.ctx, sdk.Config{Image: "deep:1", NoNetwork: true})
	r.check(err)
	r.check(errors.Join(s.CopyOut(r.ctx, "/files", dir+"/out"), r.RemoveImage("deep:1")))
	r.equal("the number of files", countEntries(dir+"/out"), 126)
	r.equal("the file that every layer replaces", read(dir+"/out/top"), "125\n")
}

func TestLongPackageIdlesAndExpires(t *testing.T) {
	takesMinutes(t)
	r := onPackage(t)
	s := r.boot(sdk.Config{NoNetwork: true, IdleSuspend: time.Second})
	r.equal("a quiet command", r.sh(s, "sleep 6; echo done"), "done")
	r.within(20*time.Second, "the idle sandbox is suspended", func() bool { return r.sandbox(s.ID()).Status == "suspended" })
	r.check(s.Close())

	s = r.boot(sdk.Config{NoNetwork: true, MaxLifetime: limit(5 * time.Second)})
	fork, err := s.Fork(r.ctx)
	r.check(err)
	r.is("a command at the end of the lifetime", fork.Command(r.ctx, "sleep", "1000").Run(), sdk.ErrStopped)
	r.within(5*time.Second, "the parent has stopped too", func() bool { return errors.Is(s.Resume(r.ctx), sdk.ErrStopped) })
}

func TestLongPackageNeedsNothingFromTheImageOrTheUmask(t *testing.T) {
	takesMinutes(t)
	defer syscall.Umask(syscall.Umask(0o077))
	r := onPackage(t)
	dir := r.TempDir()
	r.must("sh", "-ec", `cd $0; echo only >note; tar cf layer.tar note
		echo '{"os": "linux", "architecture": "'$1'", "rootfs": {"diff_ids": ["sha256:'$(sha256sum <layer.tar | cut -c-64)'"]}}' >config
		echo '[{"Config": "config", "RepoTags": ["empty:1"], "Layers": ["layer.tar"]}]' >manifest.json
		tar cf image.tar layer.tar config manifest.json`, dir, goruntime.GOARCH)
	_, err := r.Load(r.ctx, strings.NewReader(read(dir+"/image.tar")))
	r.check(err)
	s, err := r.Start(r.ctx, sdk.Config{Image: "empty:1"})
	r.check(err)
	r.check(errors.Join(s.CopyIn(r.ctx, dir+"/note", "/new/note"), s.CopyOut(r.ctx, "/new", dir+"/out"), r.RemoveImage("empty:1")))
	r.equal("the copy", read(dir+"/out/note"), "only\n")

	s = r.boot(sdk.Config{User: "1000", Dir: "/deep/down"})
	r.equal("what a user can read", r.sh(s, "touch mine; cat /etc/resolv.conf; stat -c %a /"), "nameserver "+world.Resolver+"\n755")
	fork, err := s.Fork(r.ctx)
	r.check(err)
	r.check(fork.Suspend(r.ctx))
	r.equal("the fork", r.sh(fork, "ls"), "mine")
	r.equal("the umask", syscall.Umask(0o077), 0o077)
}
