"""Optimisers that see a matrix only as blocks of rows.

A machine poses a ``problem`` with one of the ``losses``, and ``trainers`` solves it by ``newton``
or ``libsvm``. ``ridge`` solves ridge regression from sums, and ``lengthscale_search`` fits a
kernel's lengthscales to responses.
"""
