"""One training, whichever integration asks for it."""
