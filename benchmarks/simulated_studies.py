"""Simulated studies, whose truth is known, for the benchmarks of evidence."""

import numpy as np

import kmedist as km

N_COLUMNS = 4
BAG_SIZE = 30
# The deviations between people, and between one person's replicates. That within a bag is 1.
PERSON_SPREAD = 0.4
REPLICATE_SPREAD = 0.1
POINT_DEVIATION = (1 + PERSON_SPREAD**2 + REPLICATE_SPREAD**2) ** 0.5


def cohort(
    rng: np.random.Generator,
    n_bags: int,
    n_replicates: int,
    effect: float,
    is_regression: bool = False,
    shift: float = 0.0,
) -> km.Bags:
    """A person's trait raises the first column's mean and widens the second, by ``effect``.

    The trait is 0 or 1, or for a regression a normal number. ``shift`` is added to the last column.
    """
    n_people = n_bags // n_replicates
    traits = rng.normal(0.5, 0.5, n_people) if is_regression else np.arange(n_people) % 2
    people = np.repeat(np.arange(n_people), n_replicates)
    centres = PERSON_SPREAD * rng.normal(size=(n_people, N_COLUMNS))
    centres[:, 0] += effect * traits
    centres[:, -1] += shift
    centres = centres[people] + REPLICATE_SPREAD * rng.normal(size=(n_bags, N_COLUMNS))
    points = rng.normal(size=(n_bags, BAG_SIZE, N_COLUMNS))
    points[:, :, 1] *= np.exp(0.2 * effect * traits[people, None])
    return km.Bags(
        (points + centres[:, None]).reshape(-1, N_COLUMNS),
        BAG_SIZE * np.arange(n_bags + 1),
        labels=traits[people],
        groups=people if n_replicates > 1 else None,
    )
