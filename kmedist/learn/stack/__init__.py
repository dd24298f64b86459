"""The learner of the automatic SMMs: a weighted average of members.

Importing a member here registers it. The ridge members come first, since stores list the others
after them.
"""

from kmedist.learn.stack import ridge_members, witness  # noqa: F401
