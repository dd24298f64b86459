"""The Dask jobs that turn bags into embeddings."""
