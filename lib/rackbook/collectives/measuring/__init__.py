"""Running a sweep with torch.distributed or nccl-tests, or importing it from logs."""
