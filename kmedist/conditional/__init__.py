"""The conditional embedding: the whole distribution of a response y at any x.

``estimator`` is the way in, ``fit`` lists the steps of a fit, ``machine`` is what a fit leaves
behind, and ``distributions`` answers questions with it.
"""
