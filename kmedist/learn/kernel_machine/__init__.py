"""The learner of the SMMs on one kernel, and the functions that it fits."""
