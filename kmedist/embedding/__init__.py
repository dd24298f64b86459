"""Turning bags into kernel mean embeddings, Gram matrices and distances, as Dask jobs."""
