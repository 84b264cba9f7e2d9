// Package version holds the version of this build, and of the Firecracker release that it is tested with.
package version

// Version is the release. Packagers may set it with the linker's -X flag.
var Version = "0.1.0"

// Firecracker is the release that is tested, and that `agentvm install` downloads.
const Firecracker = "v1.16.1"

// FirecrackerSHA256 holds the checksums of the Firecracker release archives, by architecture as uname prints it.
var FirecrackerSHA256 = map[string]string{
	"x86_64":  "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
	"aarch64": "8d0e69f6d6f9a1724551f607f18504052c16c1828ee3d4d7b6e6c73380871e0e",
}
