"""Saying whether samples differ (``two_sample_test``), and where they do (``compare``)."""
