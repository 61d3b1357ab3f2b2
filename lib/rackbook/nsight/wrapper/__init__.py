"""`rackbook profile`: run one rank of a job under Nsight Systems. It needs no pandas."""
