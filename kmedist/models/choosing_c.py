"""``C="auto"``: cross-validation along a rising path of C, on the training bags alone."""

import numpy as np

from kmedist.cluster import progress
from kmedist.models.splits import assign_folds
from kmedist.models.targets import Classes
from kmedist.solvers.trainers import Trainer

_FOLDS = 5
# Folds are added until this many bags have been held out, in all and of each class.
_ENOUGH_HELD_OUT, _ENOUGH_OF_A_CLASS = 1000, 100
_STEP = 10**0.5


def choose_c(trainer: Trainer, classes: Classes, weights: np.ndarray, groups: np.ndarray | None, seed: int) -> float:
    """The C with the least hinge loss on held-out bags. Accuracy is too coarse to choose by on few bags."""
    # At this C, one bag of average weight can move its own score by about 1.
    unit = 1 / (weights.mean() * (trainer.variance(weights) or 1.0))
    held_out = _held_out_masks(classes, groups, seed)
    if not held_out:
        return 10 * unit
    lowest = min(-2, round(2 * np.log10(30 / len(weights))))
    path, losses, solutions = unit * _STEP ** np.arange(lowest, 9), [], None
    with progress.stage("Choosing C") as advance:
        for c in path:
            problems = [problem for mask in held_out for problem in classes.problems(c * weights * ~mask)]
            solutions = trainer.explore(problems, solutions)
            tests = [problem for mask in held_out for problem in classes.problems(weights * mask)]
            losses.append(sum(test.objective(0, each.scores) for test, each in zip(tests, solutions, strict=True)))
            advance()
            separated = all((s.duals <= 0.9 * p.costs).all() for s, p in zip(solutions, problems, strict=True))
            if separated or _is_past_best(losses, patient=c < 30 * unit):
                break
    # Among near ties, the smoother machine.
    return float(path[np.argmax(np.array(losses) <= 1.002 * min(losses))])


def _is_past_best(losses: list[float], patient: bool) -> bool:
    """While C is small a flat loss proves nothing: a faint signal may not have taken hold yet."""
    return len(losses) > 2 and min(losses[-2:]) > min(losses[:-2]) * (1.05 if patient else 0.998)


def _held_out_masks(classes: Classes, groups: np.ndarray | None, seed: int) -> list[np.ndarray]:
    folds, masks = assign_folds(classes.codes, groups, _FOLDS, seed), list[np.ndarray]()
    for fold in range(_FOLDS):
        mask = folds == fold
        trainable = len(np.unique(classes.codes[~mask])) == len(classes.names)
        if mask.any() and trainable:
            masks.append(mask)
            held = np.bincount(classes.codes[np.any(masks, axis=0)], minlength=len(classes.names))
            if held.sum() >= _ENOUGH_HELD_OUT and held.min() >= _ENOUGH_OF_A_CLASS:
                break
    return masks
