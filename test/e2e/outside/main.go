//go:build e2e

// Command outside uses package agentvm as a user's program would. scripts/build compiles it in a module outside the repository.
//
//	outside ARCHIVE COUNT
//
// It starts COUNT sandboxes at once from the image in ARCHIVE, and prints their IDs on one line. When its input ends, it checks
// that each sandbox still has only its own file, and closes them.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/agentvm/agentvm/pkg/agentvm"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	runtime, err := agentvm.Open(agentvm.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, runtime.Close()) }()
	archive, openErr := os.Open(os.Args[1])
	count, countErr := strconv.Atoi(os.Args[2])
	if err := errors.Join(openErr, countErr); err != nil {
		return err
	}
	images, err := runtime.Load(ctx, archive)
	if err != nil {
		return err
	}

	sandboxes, ids := make([]*agentvm.Sandbox, count), make([]string, count)
	var all errgroup.Group
	for i := range sandboxes {
		all.Go(func() (err error) {
			if sandboxes[i], err = runtime.Start(ctx, agentvm.Config{Image: images[0].Name, CPUs: 1, Memory: 64 << 20}); err != nil {
				return err
			}
			ids[i] = sandboxes[i].ID()
			return sandboxes[i].Command(ctx, "sh", "-c", "printf $0 >>/id", ids[i]).Run()
		})
	}
	if err := all.Wait(); err != nil {
		return err
	}
	fmt.Println(strings.Join(ids, " "))
	if _, err := io.Copy(io.Discard, os.Stdin); err != nil {
		return err
	}
	for _, s := range sandboxes {
		all.Go(func() error {
			id, err := s.Command(ctx, "cat", "/id").Output()
			if err == nil && string(id) != s.ID() {
				err = fmt.Errorf("the sandbox %s has the file %q", s.ID(), id)
			}
			return err
		})
	}
	return all.Wait()
}
