# rackbook run collectives -f examples/sweep.yaml
collectives: all_reduce, all_gather
max_bytes: 8 MiB
sweep:
  dtype: [float32, bfloat16]
  NCCL_PROTO: ["LL,LL128", Simple]  # a value with a comma can be swept only from a file
