"""Repairing a file store, with the originals in quarantine, and undoing that."""
