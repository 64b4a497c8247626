"""Finding the cases in a folder or a data list. Nothing here writes."""
