"""How well held-out scores calibrate probabilities and anomaly thresholds: python -m
benchmarks.calibration.
"""

import sys
import warnings

import numpy as np

import kmedist as km

SEPARATIONS = {"easy": 2.0, "middling": 0.3, "noise": 0.0}
# Classes, bags of each, and how many data sets to draw.
DESIGNS = [(2, 5, 20), (2, 30, 5), (10, 3, 5), (10, 15, 2), (50, 3, 1), (50, 10, 1)]


def draw_bags(centres: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A bag of five points about each centre."""
    return rng.normal(centres[:, None], 0.7, (len(centres), 5, centres.shape[1]))


def accuracy_and_confidence(
    route: str, n_classes: int, per_class: int, separation: float, seed: int
) -> list[float]:
    rng = np.random.default_rng(seed)
    centres = separation * rng.normal(size=(n_classes, 8))
    labels = np.arange(n_classes * per_class) % n_classes
    bags = draw_bags(centres[labels], rng)
    model = {
        "exact": km.SMMClassifier(features=None),
        "logistic": km.SMMClassifier(features=km.Nystrom(64), loss="logistic"),
        "search": km.SMMSearchCV(
            km.SMMClassifier(features=km.Nystrom(64)), {"kernel_scale": [1, 2]}
        ),
    }.get(route, km.SMMClassifier(features=km.Nystrom(64)))
    if route == "evaluate":
        table = km.evaluate(model, bags, labels, baselines=[]).predictions
        probabilities = table.filter(like="probability_").to_numpy()
        if n_classes == 2:
            probabilities = np.c_[1 - probabilities, probabilities]
    else:
        model.fit(bags, labels)
        labels = np.arange(500) % n_classes
        probabilities = model.predict_proba(draw_bags(centres[labels], rng))
    return [(probabilities.argmax(axis=1) == labels).mean(), probabilities.max(axis=1).mean()]


def print_probabilities(route: str) -> None:
    for n_classes, per_class, n_draws in DESIGNS:
        cells = []
        for separation in SEPARATIONS.values():
            draws = [
                accuracy_and_confidence(route, n_classes, per_class, separation, seed)
                for seed in range(n_draws)
            ]
            accuracy, confidence = np.mean(draws, axis=0)
            cells.append(f"{accuracy:.2f} / {confidence:.2f} ({np.ptp(draws, axis=1).max():.2f})")
        print(f"| {route} | {n_classes} × {per_class} | {' | '.join(cells)} |", flush=True)


def print_flagged_shares() -> None:
    for options in ({}, {"nu": 0.1}):
        for route, features in {"features": km.Nystrom(64), "exact": None}.items():
            cells = []
            for n_bags in (10, 30, 100):
                shares = []
                for seed in range(20):
                    bags = draw_bags(np.zeros((n_bags + 200, 8)), np.random.default_rng(seed))
                    model = km.OneClassSMM(features=features, **options).fit(bags[:n_bags])
                    shares.append((model.predict(bags[n_bags:]) < 0).mean())
                cells.append(f"{np.mean(shares):.2f}")
            print(f"| {options} | {route} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", km.KmedistWarning)
    for part in sys.argv[1:] or [
        "features",
        "exact",
        "search",
        "evaluate",
        "logistic",
        "anomalies",
    ]:
        if part == "anomalies":
            print_flagged_shares()
        else:
            print_probabilities(part)
