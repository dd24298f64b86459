"""Small weighted summaries of large data.

``squash_rows``, ``merge_coresets``, ``squash_bags`` and ``squash_supervised`` each hold the public
function of that name. The other modules are their steps.
"""
