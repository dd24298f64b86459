"""The file formats. Each opens a file as ``RawTable`` objects; ``registry.py`` lists them."""
