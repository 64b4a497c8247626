"""What a training resumes from: the files, their state, the best model and the random generators."""
