import importlib
import sys

from kmedist.loops.simd import VECTOR_BYTES

NAMES = (
    "loops",
    "embed",
    "embed_to_error",
    "bag_sizes",
    "large_bags",
    "workers",
    "gram",
    "solver",
    "logistic",
    "end_to_end",
    "arena",
    "tables",
    "survival",
    "anomalies",
    "planted",
    "batches",
    "attention",
    "flights",
    "views",
    "whole_jobs",
    "evidence",
    "null_studies",
    "startup",
    "approximations",
    "two_sample",
    "regions",
    "false_findings",
    "within",
    "contrasts",
    "drift",
    "event_drift",
    "compare_scale",
    "search",
    "ingest",
    "conditional",
    "quantiles",
    "squash",
    "squash_accuracy",
    "coreset_uses",
    "memory",
    "scale",
    "automatic_scale",
    "slides",
    "events_scale",
    "billion",
    "planning",
    "jobs",
)

if __name__ == "__main__":
    print(f"The inner loops use {8 * VECTOR_BYTES}-bit vectors.")
    for name in sys.argv[1:] or NAMES:
        if name not in NAMES:
            sys.exit(f"There is no benchmark {name!r}. Choose from: {', '.join(NAMES)}.")
        module = importlib.import_module(f"benchmarks.{name}")
        print(f"\n## {name}: {module.__doc__}\n")
        module.main()
