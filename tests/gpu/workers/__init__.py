"""What the two ranks of each check run."""
