"""Ignite handlers that make a MONAI training survive."""

from monai_ddp_ext.handlers.mlflow import MLFlowHandler
from monai_ddp_ext.handlers.resilience import ResilienceHandler
from monai_ddp_ext.handlers.store_repair import StoreRepairHandler

__all__ = ["MLFlowHandler", "ResilienceHandler", "StoreRepairHandler"]
