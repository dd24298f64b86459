import dask
import pytest

from kmedist.embedding import panels


@pytest.fixture
def one_thread():
    """For tests of very many tiny tasks, where handing each to a thread is most of the cost."""
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def small_panels(monkeypatch):
    """Panels of about 100 rows, so that bags straddle them."""
    monkeypatch.setattr(panels, "_SECONDS_PER_TASK", 3e-5)
    monkeypatch.setattr(panels, "_MIN_PANELS", 1)
