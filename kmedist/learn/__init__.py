"""Learning a bag's label: open, label, represent, learn, judge. See docs/architecture.md."""
