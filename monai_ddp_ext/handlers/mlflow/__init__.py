"""`MLFlowHandler`, and the run that a training's handlers share."""

from monai_ddp_ext.handlers.mlflow.handler import MLFlowHandler

__all__ = ["MLFlowHandler"]
