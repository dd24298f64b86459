"""Files and frames to data. ``pipeline.py`` lists the steps, and ``formats/`` the file formats."""
