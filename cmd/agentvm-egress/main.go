// Command agentvm-egress is the CNI plugin.
package main

import "github.com/agentvm/agentvm/cni-plugin/plugin"

func main() { plugin.Main() }
