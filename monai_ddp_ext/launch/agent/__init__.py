"""The process that starts and watches one node's workers."""
