"""The automatic SMM's machine: a ridge machine on each view, averaged by held-out error."""
