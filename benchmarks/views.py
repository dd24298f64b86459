"""Embedding bags in all the views, beside one embedding by 256 Nyström features."""

from functools import partial

import kmedist as km
from benchmarks.measuring import best_time, gaussian_bags, header, one_thread, row

# Bags, points in each, and columns.
SHAPES = (
    (100, 10_000, 4),
    (5000, 200, 2),
    (5000, 200, 8),
    (5000, 200, 16),
    (1000, 200, 128),
    (50_000, 20, 8),
)


def main() -> None:
    header("bags × points × columns", "`Nystrom(256)`", "all the views", "ratio")
    for shape in SHAPES:
        embed = partial(km.embed, gaussian_bags(*shape))
        with one_thread():
            nystrom, _ = best_time(partial(embed, features=km.Nystrom(256)))
            views, _ = best_time(partial(embed, features="views"))
        name = " × ".join(f"{count:,}" for count in shape)
        row(name, f"{nystrom:.2f} s", f"{views:.2f} s", f"{views / nystrom:.1f}")
