apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
clusterDomain: cluster.local
resolvConf: ""

# The kubelet must not manage the machine. Its cgroups are below the environment's cgroup.
protectKernelDefaults: true
failSwapOn: false
failCgroupV1: false
oomScoreAdj: 0
cgroupDriver: cgroupfs
enforceNodeAllocatable: []
evictionHard: {memory.available: "0%"}
imageGCHighThresholdPercent: 100

# These intervals are short because tests wait for them.
syncFrequency: 2s
featureGates: {KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 1s}

