"""What counts as a finding. Each module's `find` takes the cohort and its files' summaries."""
