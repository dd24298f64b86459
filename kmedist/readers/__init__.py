"""Files and frames to data."""
