"""Study designs in which noise can pass for a finding, for ``null_studies``.

Each takes a generator and an ``effect``: how far the ill's first column is raised, in the standard
deviations of a point. With an effect of 0 the points tell nothing, beyond any covariates.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.base import BaseEstimator

import kmedist as km

N_PEOPLE = 40
N_POINTS = 16
COLUMNS = ["a", "b"]
# The first half are ill, so whatever counts the people or the rows tells the label.
ILL = (np.arange(N_PEOPLE) < N_PEOPLE // 2).astype(int)


@dataclass
class Study:
    """What a user would give ``evaluate``, and ``compare`` unless the ``model`` is fitted."""

    data: object
    covariates: list[str] | None = None
    folds: int | str = 5
    model: BaseEstimator | None = None
    options: dict = field(default_factory=dict)


Design = Callable[[np.random.Generator, float], Study]


def centres_of(rng: np.random.Generator, signal: np.ndarray, spread: float = 0.3) -> np.ndarray:
    """Give each subject a centre of their own, with the signal added to the first column."""
    centres = rng.normal(0, spread, (len(signal), len(COLUMNS)))
    centres[:, 0] += signal
    return centres


def points_about(
    rng: np.random.Generator, centres: np.ndarray, sizes: int | np.ndarray = N_POINTS
) -> list[np.ndarray]:
    sizes = np.broadcast_to(sizes, len(centres))
    return [rng.normal(c, 1, (size, len(c))) for c, size in zip(centres, sizes, strict=True)]


def long_table(rng: np.random.Generator, centres: np.ndarray, **of_bags: object) -> pd.DataFrame:
    """Make a row for each point, with its bag's values of some further columns."""
    rows = pd.DataFrame(np.vstack(points_about(rng, centres)), columns=COLUMNS)
    return rows.assign(**{name: np.repeat(each, N_POINTS) for name, each in of_bags.items()})


def names(prefix: str, numbers: np.ndarray) -> list[str]:
    return [f"{prefix}{number:03}" for number in numbers]


def people_table(rng: np.random.Generator, effect: float, **of_bags: object) -> pd.DataFrame:
    person = names("p", np.arange(N_PEOPLE))
    return long_table(rng, centres_of(rng, effect * ILL), person=person, ill=ILL, **of_bags)


def read_people(rows: pd.DataFrame) -> Study:
    return Study(km.read_bags(rows, bag="person", label="ill"))


def repeated(rng: np.random.Generator, effect: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the person, label and centre of each bag of 20 people, who have two to four each."""
    ill = ILL[::2]
    person = np.repeat(np.arange(len(ill)), rng.integers(2, 5, len(ill)))
    return person, ill[person], centres_of(rng, 1.5 * effect * ill, 0.6)[person]


def replicates(rng: np.random.Generator, effect: float) -> Study:
    person, ill, centres = repeated(rng, effect)
    samples = names("s", np.arange(len(person)))
    table = pd.DataFrame({"sample": samples, "person": names("p", person), "ill": ill})
    rows = long_table(rng, centres, sample=samples)
    return Study(km.read_bags(rows, bag="sample", label_table=table, label="ill"))


def visits(rng: np.random.Generator, effect: float) -> Study:
    person, ill, centres = repeated(rng, effect)
    visit = np.arange(len(person)) - np.searchsorted(person, person)
    rows = long_table(rng, centres, person=names("p", person), visit=visit, ill=ill)
    return Study(km.read_bags(rows, bag=["person", "visit"], label="ill"))


def windows_of_subjects(rng: np.random.Generator, effect: float) -> Study:
    person, ill, centres = repeated(rng, effect)
    day = np.arange(len(person)) - np.searchsorted(person, person)
    rows = long_table(rng, centres, person=names("p", person), time=day, ill=ill)
    rows["time"] += rng.random(len(rows))
    return Study(km.read_bags(rows, bag="person", window="time:1", label="ill"))


def rows_of_subjects(rng: np.random.Generator, effect: float) -> Study:
    person, ill, centres = repeated(rng, effect)
    rows = pd.DataFrame(rng.normal(centres, 0.2), columns=COLUMNS)
    return Study(km.read_table(rows.assign(person=names("p", person), ill=ill), label="ill"))


def windows_of_a_series(rng: np.random.Generator, effect: float) -> Study:
    """The columns and the label follow random walks, and the label changes a few times."""
    n_days = 80
    ill = np.cumsum(rng.normal(size=n_days)) % 6 < 3
    while not 0.25 < ill.mean() < 0.75:
        ill = np.cumsum(rng.normal(size=n_days)) % 6 < 3
    centres = np.cumsum(rng.normal(0, 0.3, (n_days, len(COLUMNS))), axis=0)
    centres[:, 0] += 3 * effect * ill
    rows = long_table(rng, centres, time=np.arange(n_days), ill=ill.astype(int))
    rows["time"] += rng.random(len(rows))
    return Study(km.read_bags(rows, window="time:1", label="ill"))


def facts_of_bags(rng: np.random.Generator, effect: float) -> Study:
    number = 1000 + np.arange(N_PEOPLE)
    slide = names("slide", np.arange(N_PEOPLE) // 4)
    diagnosis = np.where(ILL, "Crohn", "none")
    return read_people(people_table(rng, effect, number=number, slide=slide, diagnosis=diagnosis))


def counters(rng: np.random.Generator, effect: float) -> Study:
    rows = people_table(rng, effect)
    clock = 1.7e9 + np.cumsum(rng.exponential(30, len(rows)))
    return read_people(rows.assign(cell=np.arange(len(rows)), acquired=clock))


def unequal_sizes(rng: np.random.Generator) -> np.ndarray:
    return rng.integers(12, 21, N_PEOPLE) * np.where(ILL, 10, 1)


def sizes(rng: np.random.Generator, effect: float) -> Study:
    points = points_about(rng, centres_of(rng, effect * ILL, 0.1), unequal_sizes(rng))
    return Study(km.Bags.from_arrays(points, labels=ILL))


def weighted_sizes(rng: np.random.Generator, effect: float) -> Study:
    points = points_about(rng, centres_of(rng, effect * ILL, 0.1), unequal_sizes(rng))
    weights = [rng.uniform(0.5, 1.5, len(bag)) for bag in points]
    return Study(km.Bags.from_arrays(points, weights=weights, labels=ILL))


def small_anomalies(rng: np.random.Generator, effect: float) -> Study:
    """The bags that are labelled as anomalies are a fifth as large as all others."""
    model = km.OneClassSMM().fit(points_about(rng, centres_of(rng, np.zeros(60), 0.1), 80))
    points = points_about(rng, centres_of(rng, effect * ILL, 0.1), np.where(ILL, 16, 80))
    bags = km.Bags.from_arrays(points, labels=ILL)
    return Study(bags, folds="prefit", model=model, options={"positive": 1})


def cohort_with_training_bags(rng: np.random.Generator, effect: float) -> Study:
    first = people_table(rng, effect)
    model = km.AutoSMMClassifier().fit(read_people(first).data)
    new = people_table(rng, effect)
    new["person"] = "new_" + new["person"]
    return Study(read_people(pd.concat([first, new])).data, folds="prefit", model=model)


def rounding(rng: np.random.Generator, effect: float) -> Study:
    """Every bag holds the same numbers, which the ill's have in sorted order."""
    values = stats.norm.ppf((np.arange(50) + 0.5) / 50)[:, None] + rng.normal(0, 0.1, (50, 1))
    points = [np.sort(values, 0) + effect if ill else rng.permutation(values) for ill in ILL]
    return Study(km.Bags.from_arrays(points, labels=ILL))


def confounded(rng: np.random.Generator, effect: float, risk: np.ndarray, **meta: object) -> Study:
    """Make bags whose label and points both follow a risk, which the covariates settle."""
    ill = (risk + rng.normal(size=len(risk)) > 0).astype(int)
    points = points_about(rng, centres_of(rng, risk + 1.5 * effect * ill))
    return Study(km.Bags.from_arrays(points, labels=ill, meta=pd.DataFrame(meta)), list(meta))


def batches(rng: np.random.Generator, effect: float) -> Study:
    batch = np.arange(60) // 15
    return confounded(rng, effect, np.array([-1, 1, -0.5, 0.5])[batch], batch=names("B", batch))


def season(rng: np.random.Generator, effect: float) -> Study:
    day = rng.integers(0, 3 * 365, 80)
    date = (np.datetime64("2020-01-01") + day).astype(str)
    return confounded(rng, effect, 1.4 * np.sin(2 * np.pi * day / 365), date=date)


def interaction(rng: np.random.Generator, effect: float) -> Study:
    age = rng.normal(size=80)
    is_male = rng.random(80) < 0.5
    sex = np.where(is_male, "M", "F")
    return confounded(rng, effect, 1.4 * age * is_male, age=50 + 10 * age, sex=sex)


def pairs(rng: np.random.Generator, effect: float) -> Study:
    person = np.arange(N_PEOPLE) % (N_PEOPLE // 2)
    centres = centres_of(rng, 0 * ILL, 0.5)[person] + centres_of(rng, effect * ILL, 0.1)
    return Study(km.Bags.from_arrays(points_about(rng, centres), labels=ILL, groups=person))


def leave_one_out(rng: np.random.Generator, effect: float) -> Study:
    ill = ILL[::2]
    meta = pd.DataFrame({"person": names("p", np.arange(len(ill)))})
    points = points_about(rng, centres_of(rng, 1.5 * effect * ill))
    return Study(km.Bags.from_arrays(points, labels=ill, meta=meta), folds="person")


def leave_a_batch_out(rng: np.random.Generator, effect: float) -> Study:
    batch = np.arange(N_PEOPLE) // 10
    ill = (np.arange(N_PEOPLE) % 10 < np.where(batch < 2, 8, 2)).astype(int)
    meta = pd.DataFrame({"batch": names("B", batch)})
    points = points_about(rng, centres_of(rng, 1.5 * effect * ill))
    return Study(km.Bags.from_arrays(points, labels=ill, meta=meta), folds="batch")


DESIGNS: dict[str, Design] = {
    "replicates, by a label table": replicates,
    "visits, in the bag's key": visits,
    "windows of 20 subjects": windows_of_subjects,
    "rows of 20 subjects, with no bags": rows_of_subjects,
    "before and after, in pairs": pairs,
    "windows of one random walk": windows_of_a_series,
    "an id, a slide's name and a copy of the label": facts_of_bags,
    "a row number and a clock": counters,
    "one class's bags ten times as large": sizes,
    "the same, with weighted points": weighted_sizes,
    "small bags as anomalies": small_anomalies,
    "a second cohort that holds the first": cohort_with_training_bags,
    "the same values in another order": rounding,
    "a batch as a covariate": batches,
    "a season as a covariate": season,
    "covariates that interact": interaction,
    "one person left out at a time": leave_one_out,
    "one uneven batch left out at a time": leave_a_batch_out,
}
