"""The learner of the automatic SMMs: a weighted average of members."""
