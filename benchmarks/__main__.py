import importlib
import sys

NAMES = (
    "embed",
    "gram",
    "approximations",
    "two_sample",
    "solver",
    "memory",
    "ingest",
    "search",
    "conditional",
    "squash",
    "squash_accuracy",
    "scale",
)

if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        if name not in NAMES:
            sys.exit(f"There is no benchmark {name!r}. Choose from: {', '.join(NAMES)}.")
        module = importlib.import_module(f"benchmarks.{name}")
        print(f"\n## {name}: {module.__doc__}\n")
        module.main()
