"""The root cause of a supervised job's failure, from its workers' records."""
