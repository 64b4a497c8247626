"""`monai-ddp inspect`: finding the mode that a network needs, without its training."""
