"""The code that runs on a rank. It needs only torch, numpy and TorchRec."""
