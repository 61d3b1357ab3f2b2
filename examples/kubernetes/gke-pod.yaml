# The RDMA networks and Google's NCCL plugin. This has never been run on GKE.
# Use the network names of your cluster: kubectl get networks.networking.gke.io
metadata:
  annotations:
    networking.gke.io/default-interface: eth0
    networking.gke.io/interfaces: |
      [{"interfaceName": "eth0", "network": "default"},
       {"interfaceName": "eth2", "network": "rdma-0"}, {"interfaceName": "eth3", "network": "rdma-1"},
       {"interfaceName": "eth4", "network": "rdma-2"}, {"interfaceName": "eth5", "network": "rdma-3"},
       {"interfaceName": "eth6", "network": "rdma-4"}, {"interfaceName": "eth7", "network": "rdma-5"},
       {"interfaceName": "eth8", "network": "rdma-6"}, {"interfaceName": "eth9", "network": "rdma-7"}]
spec:
  containers:
    - name: ranks
      env:
        - {name: LD_LIBRARY_PATH, value: "/usr/local/gib/lib64:/usr/local/nvidia/lib64"}
      volumeMounts:
        - {name: gib, mountPath: /usr/local/gib}
  volumes:
    - {name: gib, hostPath: {path: /home/kubernetes/bin/gib}}
