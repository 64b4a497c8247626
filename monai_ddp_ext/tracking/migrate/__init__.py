"""Copying a file store into MLflow's SQLite database."""
