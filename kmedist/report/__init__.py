"""One self-contained HTML page about a result: its ``Summary``, plots, and the facts behind it.

A result's ``save_report`` lies in a lower layer, and imports its entrance from here when it is
called. That is the one exception to the layers, and it keeps matplotlib from loading sooner.
"""

from kmedist.report.comparison_page import save_comparison_report
from kmedist.report.evaluation_page import save_evaluation_report

__all__ = ["save_comparison_report", "save_evaluation_report"]
