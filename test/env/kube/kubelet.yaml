apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
clusterDomain: cluster.local
resolvConf: ""

# The machine is not the kubelet's to manage. Its cgroups are below the environment's own.
protectKernelDefaults: true
failSwapOn: false
failCgroupV1: false
oomScoreAdj: 0
cgroupDriver: cgroupfs
enforceNodeAllocatable: []
evictionHard: {memory.available: "0%"}
imageGCHighThresholdPercent: 100

# Tests wait for these.
syncFrequency: 2s
featureGates: {KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 1s}

