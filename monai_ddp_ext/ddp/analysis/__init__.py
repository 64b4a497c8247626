"""Which parameters a step uses, the torch mode that this needs, and the guard of a pinned mode."""
