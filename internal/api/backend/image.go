package backend

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/opencontainers/image-spec/identity"
)

// imageNames lists what containerd may call an image: the name as it is, with the default tag, and as nerdctl completes it.
func imageNames(name string) []string {
	names := []string{name}
	if !strings.ContainsAny(path.Base(name), ":@") {
		names = append(names, name+":latest")
	}
	if full, err := reference.ParseDockerRef(name); err == nil {
		names = append(names, full.String())
	}
	return slices.Compact(names)
}

func (s *service) findImage(ctx context.Context, name string) (containerd.Image, error) {
	names := imageNames(name)
	for _, name := range names {
		if image, err := s.client.GetImage(ctx, name); !errdefs.IsNotFound(err) {
			return image, err
		}
	}
	return nil, fmt.Errorf("containerd's namespace %s has no image %s: pull or load it", s.Namespace, strings.Join(names, " or "))
}

func (s *service) readImage(ctx context.Context, p *plan) error {
	image, err := s.findImage(ctx, p.Image)
	if err != nil {
		return err
	}
	config, err := image.Spec(ctx)
	if err != nil {
		return fmt.Errorf("read the image %s: %w", p.Image, err)
	}
	p.Image, p.layers, p.env, p.user = image.Name(), identity.ChainID(config.RootFS.DiffIDs).String(), config.Config.Env, config.Config.User
	if _, err = s.client.SnapshotService(s.Snapshotter).Stat(ctx, p.layers); errdefs.IsNotFound(err) {
		err = image.Unpack(ctx, s.Snapshotter)
	}
	return err
}
