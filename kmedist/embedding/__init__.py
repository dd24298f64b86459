"""The Dask jobs: embeddings, Gram matrices, MMD and two-sample tests."""
