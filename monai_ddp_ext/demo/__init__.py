"""`monai-ddp demo`: the whole job, on real MRI and a real server."""
