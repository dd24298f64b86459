import pytest

from kmedist.embedding import panels


@pytest.fixture
def small_panels(monkeypatch):
    """Panels of about 100 rows, so that bags straddle them."""
    monkeypatch.setattr(panels, "_SECONDS_PER_TASK", 3e-5)
    monkeypatch.setattr(panels, "_FEWEST_PANELS", 1)
