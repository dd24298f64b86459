"""File formats. ``base.py`` says what one is, and ``registry.py`` lists them."""
