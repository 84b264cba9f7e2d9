// Package launch is the shim's side of containerd's binary protocol: start, delete and -info.
//
// containerd's own library for this speaks only to daemons from 2.3 on. A bare address and version 2 of the task
// API work with all of them.
package launch

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"

	task "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/log"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/sys/version"
)

// Runtime is the name that clients ask for.
const Runtime = "io.containerd.agentvm.v2"

// invocation is containerd's command line.
type invocation struct {
	namespace, id, address, bundle string
	debug                          bool
}

// Run carries out one invocation.
func Run(args []string) error {
	var in invocation
	flags := flag.NewFlagSet("containerd-shim-agentvm-v2", flag.ExitOnError)
	flags.StringVar(&in.namespace, "namespace", "", "the container's containerd namespace")
	flags.StringVar(&in.id, "id", "", "the container's ID")
	flags.StringVar(&in.address, "address", "", "containerd's socket")
	flags.StringVar(&in.bundle, "bundle", ".", "the container's bundle")
	flags.BoolVar(&in.debug, "debug", false, "log more")
	flags.String("publish-binary", "", "unused")
	info := flags.Bool("info", false, "print the runtime's features, as protobuf")
	showVersion := flags.Bool("v", false, "print the version")
	_ = flags.Parse(args) // It exits on an error.

	switch action := flags.Arg(0); {
	case *showVersion:
		_, err := fmt.Println(flags.Name(), version.Version)
		return err
	case *info:
		return printInfo()
	case in.id == "" || in.namespace == "":
		return errors.New("containerd starts this program: run a container with --runtime " + Runtime)
	case action == "start":
		return in.start()
	case action == "delete":
		return in.delete()
	case action == "serve":
		return in.serve()
	default:
		return fmt.Errorf("unknown action %q", action)
	}
}

// delete runs after every shim exits, and has something to clean up only if the shim died.
func (in invocation) delete() error {
	if !ocispec.PodOfBundle(in.bundle).Joins {
		removeSocket(in.bundle)
	}
	exit, err := sandbox.Recover(context.Background(), in.id, in.bundle)
	if err != nil {
		// Failing would only make containerd keep the bundle, and report a status that no process had.
		log.L.WithError(err).Error("clean up after the shim")
	}
	return printMessage(&task.DeleteResponse{ExitStatus: exit.Status, ExitedAt: timestamppb.New(exit.At)})
}

func printMessage(m proto.Message) error {
	body, err := proto.Marshal(m)
	if err == nil {
		_, err = os.Stdout.Write(body)
	}
	return err
}
