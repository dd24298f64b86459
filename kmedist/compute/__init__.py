"""Connecting to Dask, planning blocks, running graphs and reporting progress."""
