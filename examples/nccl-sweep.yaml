# The NCCL settings that are worth trying, one at a time. docs/tuning.md explains the result.
#   rackbook run collectives -f examples/nccl-sweep.yaml --slurm --nodes 4 --gpus-per-node 8
# Add a variable that your site needs as -p NCCL_IB_HCA=mlx5. `-p env=...` would replace the sweep.

# Narrow these to the collectives and message sizes of your own job.
collectives: all_reduce, all_gather, reduce_scatter, alltoall
sizes: 64K, 1M, 16M, 256M, 1G
warmup: 5
iterations: 50
launches: 5

sweep:
  env:
    - {} # the default

    # ^ removes a choice. Forcing one algorithm can fail for a collective that does not have it.
    - { NCCL_ALGO: ^Tree }
    - { NCCL_NVLS_ENABLE: 0 }

    # Never enable LL128: on a platform that does not support it, it can corrupt data. ^LL is not
    # safe either, because it enables every other protocol.
    - { NCCL_PROTO: ^LL128 }
    - { NCCL_PROTO: Simple }

    # More thread blocks can raise the bandwidth, but leave less of the GPU for computation.
    - { NCCL_MIN_CTAS: 32 }

    # The depth of the pipeline. The defaults are 4 MiB, and 128 KiB for sends between nodes.
    - { NCCL_BUFFSIZE: 8388608 }
    - { NCCL_P2P_NET_CHUNKSIZE: 524288 }

    # These matter only between nodes.
    - { NCCL_IB_QPS_PER_CONNECTION: 4 }
    - { NCCL_CROSS_NIC: 0 }
    - { NCCL_CROSS_NIC: 1 }
