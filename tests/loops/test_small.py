import subprocess
import sys

# A process of its own, since other tests load all of these.
SMALL_JOB = """
import sys
import numpy as np
import kmedist as km
from kmedist.loops import landmarks, pairs

rng = np.random.default_rng(0)
labels = np.arange(40) % 2
bags = [rng.normal(3 * label, size=(5, 6)) for label in labels]
assert (km.AutoSMMClassifier().fit(bags, labels).predict(bags) == labels).all()
assert not landmarks._landmark_sums.signatures
assert not pairs._strip_sums.signatures
assert "distributed" not in sys.modules
"""


def test_a_small_job_needs_neither_the_tiled_loops_nor_distributed():
    done = subprocess.run([sys.executable, "-c", SMALL_JOB], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
