"""A package, so that no installed one of this name is imported in its place."""
