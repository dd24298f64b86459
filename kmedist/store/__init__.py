"""The Zarr format. docs/store-format.md describes it."""
