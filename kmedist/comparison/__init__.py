"""Where distributions differ: the search over columns and regions that is behind ``compare``."""
