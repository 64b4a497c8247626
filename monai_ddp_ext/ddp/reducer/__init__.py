"""Buckets of gradients, and the order in which all ranks send them."""
