"""Which bags are held out together, and which count as independent of one another."""
