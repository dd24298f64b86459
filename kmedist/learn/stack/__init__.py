"""The learner of the automatic SMMs: a weighted average of members.

Importing a member here registers it.
"""

from kmedist.learn.stack import relevance, ridge_members, trees, witness  # noqa: F401
