"""Jobs larger than a worker, on two workers of 1 GB each."""

import tempfile

import dask.array as da
import numpy as np

import kmedist as km
from benchmarks.measuring import gaussian_bags, header, small_cluster


def main() -> None:
    header("job", "time", "peak of a worker", "peak of the client")
    rng = da.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        giant = km.Bags(
            rng.standard_normal((20_000_000, 16), chunks=(250_000, 16), dtype=np.float32),
            [0, 20_000_000],
        )
        with small_cluster("store one bag of 20 million × 16 (1.3 GB)"):
            giant.save(f"{folder}/giant")
        with small_cluster("embed it, 1,024 random features"):
            km.embed(
                km.load(f"{folder}/giant"), features="random", store=f"{folder}/giant-embedded"
            )

        labels = np.arange(600_000) % 2
        points = rng.standard_normal((6_000_000, 4), chunks=(500_000, 4), dtype=np.float32)
        scales = da.repeat(da.from_array((1 + labels / 2).astype(np.float32), 50_000), 10)
        many = km.Bags(points * scales[:, None], np.arange(600_001) * 10, labels=labels)
        with small_cluster("embed 600,000 bags of 10 to 1,024 features (2.5 GB)"):
            embeddings = km.embed(many, features="random", store=f"{folder}/many")
        with small_cluster("fit a linear SMM to them, streamed, C = 1"):
            km.SMMClassifier(calibrate=False, level2=None, C=1).fit(embeddings)

        small = gaussian_bags(30_000, 5, 4)
        wide = (
            small.samples.reshape(-1, 20).std(axis=1)
            + np.random.default_rng(0).normal(scale=0.1, size=30_000)
            > 1.1
        )
        with small_cluster("write the exact Gram matrix of 30,000 bags of 5 (3.6 GB)"):
            gram = km.gram(small, store=f"{folder}/gram")
        with small_cluster("fit an SMM to that Gram matrix, all defaults"):
            model = km.SMMClassifier().fit(gram, wide)
        with small_cluster("predict its rows"):
            accuracy = model.score(gram, wide)
        print(
            f"\nRank {model.coef_.shape[1]}, factor's error {model.level2_error_:.0e}, "
            f"training accuracy {accuracy:.3f}"
        )
