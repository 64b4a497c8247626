"""`monai-ddp explain`: the root cause in any training log."""
