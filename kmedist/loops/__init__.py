"""The Numba inner loops. Each is serial and releases the GIL; Dask does the threading."""
