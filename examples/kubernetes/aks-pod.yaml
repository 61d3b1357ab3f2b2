# InfiniBand needs to pin memory. This has never been run on AKS.
spec:
  containers:
    - name: ranks
      securityContext:
        capabilities:
          add: [IPC_LOCK]
