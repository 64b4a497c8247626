"""The checks of `monai-ddp doctor`."""
