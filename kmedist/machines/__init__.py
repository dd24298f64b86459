"""The fitted function inside an SMM, on explicit features or on the exact kernel."""
