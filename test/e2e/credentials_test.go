//go:build e2e

package e2e

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/coder/websocket"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/agentvm/agentvm/test/e2e/world"
)

const secret = "sk/real+7Qx2mVb9LcT4wZp8"

var masked = strings.Repeat("*", len(secret))

func (r *rig) setSecret(name, value string) string {
	r.Helper()
	cmd := r.command("agentvm", "secret", "set", name)
	cmd.Stdin = strings.NewReader(value)
	r.succeeded("secret set", r.finish(cmd))
	return "/etc/agentvm/secrets/" + name
}

// withCredential gives a container the credential TOKEN for api.test, followed by any others in more.
func (r *rig) withCredential(w *world.World, more ...string) oci.SpecOpts {
	return withPolicy(r.policy(fmt.Sprintf(`allow: [other.test, api.test]
		trust: [%s]
		capture: true
		credentials:
		- {env: TOKEN, file: %s, hosts: [api.test, untrusted.test]}
		`, r.write(r.TempDir()+"/ca.pem", string(w.CA)), r.setSecret("token", secret+"\r\n")) + strings.Join(more, "\n")))
}

// requests returns the HTTP requests that have arrived.
func requests(w *world.World) string {
	var kept []string
	for line := range strings.SplitSeq(w.Arrivals(), "\n") {
		if strings.Contains(line, "://") {
			kept = append(kept, line)
		}
	}
	return lines(kept...)
}

func TestCredentialGoesOnlyWhereItMay(t *testing.T) {
	r := onAgentvm(t)
	w := r.startWorld()
	runs := r.TempDir() + "/runs"
	c := r.startOnline(busybox, oci.WithEnv([]string{"TOKEN=given"}), r.withCredential(w,
		`- {env: LIMITED, command: [sh, -c, "echo >>`+runs+`; echo from-a-command"], hosts: [api.test], methods: [get], paths: [/repos/acme/*]}`))
	placeholder, limited, _ := strings.Cut(c.sh("echo $TOKEN $LIMITED"), " ")
	r.equal("the first process's variable", c.sh(`tr '\0' '\n' </proc/1/environ | grep ^TOKEN=`), "TOKEN="+placeholder)

	c.probes(
		"fetch GET https://api.test/bearer bearer $TOKEN", "200 hello",
		"fetch GET https://api.test/basic basic $TOKEN", "200",
		"fetch GET https://api.test/header header $TOKEN", "200",
		"fetch GET https://api.test/query?key=$TOKEN", "200",
		"fetch GET https://api.test/repos/acme/a/b bearer $LIMITED", "200",
		"fetch GET https://api.test/repos/acme/c bearer $LIMITED", "200",
		"fetch DELETE https://api.test/repos/acme/a bearer $LIMITED", "200",
		"fetch GET https://api.test/repos/other bearer $LIMITED", "200",
		"fetch GET https://api.test/repos/acme/%2e%2e/other bearer $LIMITED", "",
		"fetch GET http://api.test/plain bearer $TOKEN", "200",
		"fetch GET http://other.test/other bearer $TOKEN", "200",
		"fetch GET https://untrusted.test/ bearer $TOKEN", "502 agentvm: tls: failed to verify certificate",
		"tls "+good+":443 api.test denied.test", "403",
		"tls "+good+":443 api.test other.test", "403",
		"fetch GET https://api.test/echo/header bearer $TOKEN", "200 <"+masked+"> <Bearer "+masked+">",
		"fetch GET https://api.test/echo/header basic $TOKEN", "200 <"+masked+"> <Basic bWU6****",
		"fetch GET https://api.test/echo/gzip bearer $TOKEN", "200 <"+masked+">",
		"fetch GET https://api.test/echo/split bearer $TOKEN", "200 <"+masked+">",
	)
	r.equal("the requests", requests(w), lines(
		"GET https://api.test/bearer "+secret, "GET https://api.test/basic "+secret, "GET https://api.test/header "+secret, "GET https://api.test/query "+secret,
		"GET https://api.test/repos/acme/a/b from-a-command", "GET https://api.test/repos/acme/c from-a-command",
		"DELETE https://api.test/repos/acme/a "+limited, "GET https://api.test/repos/other "+limited, "GET https://api.test/repos/acme/../other "+limited,
		"GET http://api.test/plain "+placeholder, "GET http://other.test/other "+placeholder,
		"GET https://api.test/echo/header "+secret, "GET https://api.test/echo/gzip "+secret, "GET https://api.test/echo/split "+secret,
	))
	r.equal("the runs of the command", read(runs), "\n")

	// Search the guest's memory, and then every place on the host where the guest or its client could have left the secret.
	sandbox := r.sandbox(c.ID())
	memory := r.residentMemory(sandbox.VMMPID)
	r.equal("whether the guest's memory has the placeholder", bytes.Contains(memory, []byte(placeholder)), true)
	r.equal("whether the guest's memory has the secret", bytes.Contains(memory, []byte(secret[6:])), false)
	r.equal("whether the spec has the secret", strings.Contains(r.must("ctr", "container", "info", c.ID()), secret), false)
	r.equal("the CA in the image's layers", r.try("grep", "-rl", "BEGIN CERTIFICATE", proc(sandbox.TaskPID, "root/etc"), proc(sandbox.TaskPID, "root/dev")).stdout, "")

	r.setSecret("token", "rotated-value\n")
	c.probes("fetch GET https://api.test/next bearer $TOKEN", "200")
	r.equal("the request after a rotation", requests(w), "GET https://api.test/next rotated-value")
	r.contains("the audit log", r.must("agentvm", "audit", c.ID()), "allow credential api.test:443  TOKEN for GET /bearer", "LIMITED for DELETE")
	r.equal("the files that have the secret", r.try("grep", "-rlF", "-D", "skip", secret[6:], "/var/lib/agentvm/audit", "/run/agentvm", envDir+"/containerd.log",
		bundle(c.ID())+"/config.json").stdout, "")
}

// residentMemory reads a process's resident pages.
func (r *rig) residentMemory(pid int) (all []byte) {
	r.check(syscall.Kill(pid, syscall.SIGSTOP))
	defer func() { r.check(syscall.Kill(pid, syscall.SIGCONT)) }()
	pagemap, err := os.Open(proc(pid, "pagemap"))
	r.check(err)
	memory, err := os.Open(proc(pid, "mem"))
	r.check(err)
	defer func() { _, _ = pagemap.Close(), memory.Close() }()
	size := int64(os.Getpagesize())
	page := make([]byte, size)
	for line := range strings.Lines(read(proc(pid, "maps"))) {
		var from, to int64
		if _, err := fmt.Sscanf(line, "%x-%x rw-", &from, &to); err != nil {
			continue
		}
		entries := make([]byte, (to-from)/size*8)
		_, _ = pagemap.ReadAt(entries, from/size*8)
		for i := range (to - from) / size {
			if binary.NativeEndian.Uint64(entries[i*8:])>>63 == 1 {
				n, _ := memory.ReadAt(page, from+i*size)
				all = append(all, page[:n]...)
			}
		}
	}
	return all
}

func TestCredentialInStreams(t *testing.T) {
	r := onAgentvm(t)
	w := r.startWorld()
	w.Mux.Handle("/mock/", grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		if method, _ := grpc.Method(stream.Context()); method != "/mock/Chat" {
			return status.Error(codes.NotFound, "no such method")
		}
		stream.SetTrailer(metadata.Pairs("echo", metadata.ValueFromIncomingContext(stream.Context(), "authorization")[0]))
		for message := new(wrapperspb.StringValue); stream.RecvMsg(message) == nil; {
			_ = stream.SendMsg(message)
		}
		return nil
	})))
	w.Mux.HandleFunc("/socket", func(out http.ResponseWriter, request *http.Request) {
		conn, err := websocket.Accept(out, request, &websocket.AcceptOptions{CompressionMode: websocket.CompressionContextTakeover, CompressionThreshold: 1})
		for message := []byte(world.Credential(request)); err == nil; _, message, err = conn.Read(r.ctx) {
			_ = conn.Write(r.ctx, websocket.MessageText, message)
		}
	})
	events := make(chan []byte, 1)
	w.Mux.HandleFunc("POST /events", func(_ http.ResponseWriter, request *http.Request) {
		body, _ := io.ReadAll(request.Body)
		events <- body
	})
	w.Mux.HandleFunc("GET /events", func(out http.ResponseWriter, request *http.Request) {
		out.Header().Set("Content-Type", "text/event-stream")
		for http.NewResponseController(out).Flush() == nil {
			select {
			case event := <-events:
				_, _ = fmt.Fprintf(out, "data: %s\n\n", event)
			case <-request.Context().Done():
				return
			}
		}
	})
	r.startOnline(busybox, r.withCredential(w)).probes(
		"grpc api.test:443 $TOKEN", "EOF [Bearer "+masked+"] NotFound",
		"websocket wss://api.test/socket?key=$TOKEN", masked,
		"events https://api.test/events?key=$TOKEN", "text/event-stream",
	)
	r.contains("the requests", requests(w), "/mock/Chat "+secret, "/socket "+secret, "/events "+secret)
}

// serveGit serves the repositories in a directory to clients that present the secret.
func (r *rig) serveGit(w *world.World, dir string) {
	git, err := exec.LookPath("git")
	r.check(err)
	backend := &cgi.Handler{Path: git, Args: []string{"http-backend"}, Root: "/git", Env: []string{"GIT_PROJECT_ROOT=" + dir, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=me"}}
	w.Mux.HandleFunc("/git/", func(out http.ResponseWriter, request *http.Request) {
		if world.Credential(request) != secret {
			out.Header().Set("WWW-Authenticate", `Basic realm="git"`)
			out.WriteHeader(http.StatusUnauthorized)
			return
		}
		body, _ := io.ReadAll(request.Body) // CGI needs the length.
		request.Body, request.ContentLength, request.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
		backend.ServeHTTP(out, request)
	})
}

func TestCredentialWithCurlGitAndPython(t *testing.T) { withCurlGitAndPython(t, 2<<20) }

func TestLongCredentialWithALargePush(t *testing.T) {
	takesMinutes(t)
	withCurlGitAndPython(t, scaled(50<<20))
}

func withCurlGitAndPython(t *testing.T, pushed int) {
	r := onAgentvm(t)
	w, dir := r.startWorld(), r.TempDir()
	r.must("git", "init", "-q", "--bare", dir+"/repo")
	r.serveGit(w, dir)
	c := r.startOnline(python, r.withCredential(w), oci.WithMounts([]specs.Mount{{Type: "tmpfs", Source: "tmpfs", Destination: "/tmp"}}))
	c.sh(fmt.Sprintf(`curl -fsS -H "Authorization: Bearer $TOKEN" https://api.test/curl
		curl -fsSkL -H "X-Api-Key: $TOKEN" https://api.test/redirect
		python3 -c 'import os, ssl, urllib.request as u
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
u.urlopen("https://api.test/urllib?key=" + os.environ["TOKEN"], context=context).read()'
		cd /tmp; git clone -q https://me:$TOKEN@api.test/git/repo; cd repo
		head -c %d /dev/urandom >large; git -c core.compression=0 add large
		git -c user.name=me -c user.email=me@example.test commit -qm large; git -c core.compression=0 push -q origin HEAD:pushed`, pushed))
	got := requests(w)
	r.contains("the requests", got, "/curl "+secret, "/urllib "+secret, "/redirect "+secret, "other.test/landed agentvm_placeholder_")
	r.equal("the size that was pushed", r.must("git", "-C", dir+"/repo", "cat-file", "-s", "pushed:large"), fmt.Sprint(pushed))
}

// withAWS returns a mock store, and the option that gives a container a credential for S3 and SQS that the store accepts.
func (r *rig) withAWS(w *world.World) (*world.AWS, oci.SpecOpts) {
	store := &world.AWS{KeyID: "ASIAREALKEYID0000001", Secret: "real/secret+key", SessionToken: "real-session-token"}
	w.Mux.Handle("aws.test/", store)
	file := r.setSecret("aws", fmt.Sprintf("[default]\r\n[work]\r\naws_access_key_id = %s\r\naws_secret_access_key=%s\r\naws_session_token = %s\r\n", store.KeyID, store.Secret, store.SessionToken))
	return store, r.withCredential(w, `- {aws: {file: `+file+`, profile: work}, hosts: [aws.test], services: [s3, sqs]}`)
}

func TestCredentialForAWSIsSignedAgain(t *testing.T) {
	r := onAgentvm(t)
	w := r.startWorld()
	store, policy := r.withAWS(w)
	c := r.startOnline(python, policy)
	c.probes("s3 https://aws.test", "stored")
	r.equal("the object", string(store.Object("/bucket/a dir/ü+1")), "stored")
	const signed = `curl -sS -u $AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY -d Action=Any --aws-sigv4 aws:amz:eu-west-1:`
	r.equal("a request with a hashed body", c.sh(signed+"sqs 'https://aws.test/?b=2&a=1'"), "verified")
	w.Arrivals()
	r.contains("the refusals", c.sh(signed+"sts https://aws.test/; "+signed+"s3 -H 'x-amz-content-sha256: STREAMING-AWS4-HMAC-SHA256-PAYLOAD' https://aws.test/"),
		"the service &#34;sts&#34; is not among", "cannot be signed again with the real key: STREAMING-AWS4-HMAC-SHA256-PAYLOAD")
	r.equal("the refused requests that arrived", requests(w), "")
}

// withClients gives a container a root that contains Node, Java, Chromium, the AWS CLI and OpenTofu.
func (r *rig) withClients() oci.SpecOpts {
	takesMinutes(r.T)
	dir := r.TempDir()
	r.must("sh", "-ec", `cd $0; mkdir upper work root; mount -t overlay -o lowerdir=$1,upperdir=upper,workdir=work overlay root`, dir, os.Getenv("AGENTVM_CLIENTS"))
	r.undo("umount", dir+"/root")
	return oci.WithRootFSPath(dir + "/root")
}

func TestLongCredentialWithOtherClients(t *testing.T) {
	for name, script := range map[string]string{
		"requests": `python3 -c 'import os, requests; print(requests.get(os.environ["URL"]).text)'`,
		"node":     `node -e 'require("https").get(process.env.URL, r => r.pipe(process.stdout))'`,
		"java": `echo 'class A { public static void main(String[] a) throws Exception {
			java.net.URI.create(System.getenv("URL")).toURL().openStream().transferTo(System.out); } }' >/tmp/A.java; java -Xint /tmp/A.java`,
		// The server advertises QUIC, so Chromium has to fall back to TCP.
		"chromium": `chromium --headless --no-sandbox --disable-gpu --disable-dev-shm-usage --dump-dom "$URL"`,
	} {
		t.Run(name, func(t *testing.T) {
			if inLab && (name == "java" || name == "chromium") {
				t.Skip("this is too slow for the lab")
			}
			r := onAgentvm(t)
			root, w := r.withClients(), r.startWorld()
			w.Mux.HandleFunc("/client", func(out http.ResponseWriter, _ *http.Request) {
				out.Header().Set("Alt-Svc", `h3=":443"`)
				_, _ = fmt.Fprint(out, `<html>hello<img src="/second">`)
			})
			c := r.startOnline(busybox, root, r.withCredential(w))
			r.contains("the output", c.sh(`export URL="https://api.test/client?key=$TOKEN"; `+script), "hello")
			got := w.Arrivals()
			r.contains("what arrived", got, "/client "+secret)
			r.equal("whether QUIC arrived", strings.Contains(got, "udp "), false)
		})
	}
}

func TestLongCredentialWithAWSTools(t *testing.T) {
	for name, script := range map[string]string{
		"aws": `echo stored >/tmp/file; aws --endpoint-url https://aws.test s3 cp /tmp/file s3://bucket/object`,
		"tofu": `cd /tmp; echo 'terraform {
			backend "s3" {
				bucket = "bucket"
				key = "object"
				endpoints = {s3 = "https://aws.test"}
				use_path_style = true
				skip_credentials_validation = true
				skip_requesting_account_id = true
			}
			}
			output "note" { value = "stored" }' >main.tf; tofu init; tofu apply -auto-approve`,
	} {
		t.Run(name, func(t *testing.T) {
			r := onAgentvm(t)
			root := r.withClients()
			if name == "tofu" && (inLab || !exists(os.Getenv("AGENTVM_CLIENTS")+"/usr/local/bin/tofu")) {
				t.Skip("OpenTofu is too slow for the lab, and is installed only where micromamba is")
			}
			store, policy := r.withAWS(r.startWorld())
			r.startOnline(busybox, root, policy).sh("export AWS_REGION=eu-west-1 AWS_EC2_METADATA_DISABLED=true; " + script)
			r.contains("the object", string(store.Object("/bucket/object")), "stored")
		})
	}
}
