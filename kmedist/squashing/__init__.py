"""Small weighted summaries of large data.

``coresets`` keeps a few rows of a table, ``bags`` a few points of each bag, and ``supervised``
turns labelled rows into a few Gaussians. The other modules are their steps.
"""
