import logging

import pytest
from distributed import LocalCluster


@pytest.fixture
def threaded_cluster():
    """Makes a cluster in this process, which starts at once. It still talks over loopback."""

    def make(n_workers=1, protocol="tcp", **options):
        return LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            processes=False,
            protocol=protocol,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
            **options,
        )

    return make
