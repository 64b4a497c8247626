"""Our code inside a worker process."""
