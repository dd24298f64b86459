"""Delimited text: its encoding, dialect, header and footer, and how it is cut and parsed."""
