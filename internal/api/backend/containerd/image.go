package containerd

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/opencontainers/image-spec/identity"
)

// imageNames lists the names under which containerd may store an image: as given, with the default tag, and fully qualified.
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

func (s *service) readImage(ctx context.Context, p *plan) error {
	names := imageNames(p.Image)
	image, err := s.client.GetImage(ctx, names[0])
	for i := 1; i < len(names) && errdefs.IsNotFound(err); i++ {
		image, err = s.client.GetImage(ctx, names[i])
	}
	if errdefs.IsNotFound(err) {
		return fmt.Errorf("containerd's namespace %s has no image %s: pull or load it", s.Namespace, strings.Join(names, " or "))
	} else if err != nil {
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
