"""What a worker's MONAI engines get in every integration: shards, AutoDDP, checkpoints."""
