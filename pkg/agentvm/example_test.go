package agentvm_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"github.com/agentvm/agentvm/pkg/agentvm"
)

// The examples have no output comments, so `go test` only compiles them: they need root, a VM and a registry.

func Example() {
	ctx := context.Background()
	runtime, err := agentvm.Open(agentvm.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer runtime.Close() //nolint:errcheck // The sandboxes end with the program in any case.

	sandbox, err := runtime.Start(ctx, agentvm.Config{Image: "python:3.13-slim", Allow: []string{"example.com"}})
	if err != nil {
		log.Fatal(err)
	}
	output, err := sandbox.Command(ctx, "python", "-c", "print(6 * 7)").Output()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s", output)
}

// start is the first half of Example.
func start(config agentvm.Config) (*agentvm.Runtime, *agentvm.Sandbox) {
	runtime, err := agentvm.Open(agentvm.Options{})
	if err != nil {
		log.Fatal(err)
	}
	sandbox, err := runtime.Start(context.Background(), config)
	if err != nil {
		log.Fatal(err)
	}
	return runtime, sandbox
}

func ExampleSandbox_Command() {
	runtime, sandbox := start(agentvm.Config{Image: "busybox", NoNetwork: true})
	defer runtime.Close() //nolint:errcheck // The sandboxes end with the program in any case.

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	cmd := sandbox.Command(ctx, "grep", "needle")
	cmd.User, cmd.Stdin, cmd.Stdout = "nobody", strings.NewReader("only hay\n"), os.Stdout
	err := cmd.Run()
	if exit, ok := errors.AsType[*agentvm.ExitError](err); ok {
		fmt.Println("grep exited with", exit.Code)
	} else if err != nil {
		log.Fatal(err)
	}
}

func ExampleSandbox_CopyOut() {
	ctx := context.Background()
	runtime, sandbox := start(agentvm.Config{Image: "golang", Dir: "/work"})
	defer runtime.Close() //nolint:errcheck // The sandboxes end with the program in any case.

	if err := sandbox.CopyIn(ctx, "untrusted-project", "/work"); err != nil {
		log.Fatal(err)
	}
	if output, err := sandbox.Command(ctx, "go", "build", "-o", "bin/", "./...").CombinedOutput(); err != nil {
		log.Fatalf("%v: %q", err, output)
	}
	if err := sandbox.CopyOut(ctx, "bin", "results"); err != nil {
		log.Fatal(err)
	}
}

func ExampleSandbox_Fork() {
	ctx := context.Background()
	runtime, prepared := start(agentvm.Config{Image: "busybox"})
	defer runtime.Close() //nolint:errcheck // The sandboxes end with the program in any case.

	if err := prepared.Command(ctx, "sh", "-c", "echo slow set-up >/notes").Run(); err != nil {
		log.Fatal(err)
	}
	for _, attempt := range []string{"first", "second"} {
		fork, err := prepared.Fork(ctx)
		if err != nil {
			log.Fatal(err)
		}
		notes, err := fork.Command(ctx, "sh", "-c", "echo $0 >>/notes; cat /notes", attempt).Output()
		if err := errors.Join(err, fork.Close()); err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%q\n", notes) // Each fork sees the set-up, and only its own attempt.
	}
}

func ExampleSandbox_Suspend() {
	ctx := context.Background()
	runtime, sandbox := start(agentvm.Config{Image: "busybox"})
	defer runtime.Close() //nolint:errcheck // The sandboxes end with the program in any case.

	if err := sandbox.Suspend(ctx); err != nil {
		log.Fatal(err)
	}
	// The next command wakes the sandbox.
	if err := sandbox.Command(ctx, "true").Run(); err != nil {
		log.Fatal(err)
	}
}
