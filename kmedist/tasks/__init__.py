"""What is learned from labels: a file for each task, with its targets, metrics and output columns."""
