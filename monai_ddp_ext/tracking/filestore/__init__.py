"""MLflow's file format, and scanning a store for damage. Nothing here writes."""
