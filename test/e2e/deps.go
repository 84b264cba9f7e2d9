//go:build e2e

package e2e

import (
	_ "github.com/containerd/cgroups/v3/cgroup2/stats"
	_ "github.com/containerd/cgroups/v3/cgroup1/stats"
	_ "github.com/containerd/containerd/v2/client"
	_ "github.com/containerd/console"
	_ "github.com/hanwen/go-fuse/v2/posixtest"
	_ "golang.org/x/net/dns/dnsmessage"
)
