"""The conditional mean embedding: the whole distribution of a response y at any x.

``estimator`` is the way in, and ``fitting`` lists the steps of a fit. A fit regresses the weights
of some ``atoms`` of y on a ``basis`` of x, and leaves a ``machine``. ``distributions`` answers
questions with that, and ``scoring`` judges the answers.
"""
