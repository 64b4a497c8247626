"""Logging without waiting for MLflow: the spool on disk, its upload, and closing runs."""
