"""Small weighted summaries of large data."""
