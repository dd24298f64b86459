"""The parts of a saved comparison: its regions and its tables, as attributes and arrays.

No point is among them. A centre is the mean of several rows, and a bin's edge is of one column.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from kmedist.comparison.coding import Coding, NumberColumn, TextColumn
from kmedist.comparison.microclusters import Microclusters, Partition
from kmedist.comparison.regions import Atlas, Condition, Region
from kmedist.data.bag_table import EncodedMeta, Header, encode_meta
from kmedist.data.preprocessing import Transform
from kmedist.kernels.features.projection import Projection
from kmedist.store.generation import Generation


def atlas_header(atlas: Atlas) -> Header:
    """Collect all that is needed to assign points to the regions."""
    coding = atlas.coding
    numbers = coding.numbers
    partitions = atlas.microclusters.partitions
    described = {
        "numbers": [
            {
                "name": column.name,
                "position": column.position,
                "transform": column.transform and column.transform.function,
                "n_edges": len(column.edges),
                "has_gaps": bool(column.has_gaps),
                "is_lumpy": bool(column.is_lumpy),
            }
            for column in numbers
        ],
        "texts": [asdict(column) for column in coding.texts],
        "tables": dict(coding.tables),
        "n_partitions": len(partitions),
        "regions": [_region_to_json(region) for region in atlas.regions],
    }
    arrays = {}
    if numbers:
        arrays["edges"] = np.concatenate([column.edges for column in numbers])
        arrays["cuts"] = np.concatenate([column.cuts for column in numbers])
        arrays["scores"] = np.concatenate([column.scores for column in numbers])
    for i, partition in enumerate(partitions):
        own = {"centres": partition.centres}
        if partition.projection is not None:
            own |= partition.projection.arrays()
        arrays |= {f"partition_{i}_{name}": values for name, values in own.items()}
    return {"atlas": described}, {name: (values, None) for name, values in arrays.items()}


def read_atlas(stored: Generation) -> Atlas:
    """Rebuild what ``atlas_header`` stored."""
    described = stored.attributes["atlas"]
    texts = [TextColumn(**text) for text in described["texts"]]
    coding = Coding(_read_numbers(stored, described["numbers"]), texts, described["tables"])
    partitions = []
    for i in range(described["n_partitions"]):
        arrays = _read_arrays(stored, f"partition_{i}_")
        partitions.append(Partition(arrays["centres"], Projection.from_arrays(arrays)))
    microclusters = Microclusters(partitions)
    regions = [_region_from_json(region, len(microclusters)) for region in described["regions"]]
    return Atlas(coding, microclusters, regions)


def _read_numbers(stored: Generation, described: list[dict[str, Any]]) -> list[NumberColumn]:
    if not described:
        return []
    n_edges = np.array([column["n_edges"] for column in described])
    edges = np.split(stored.arrays["edges"].read(), np.cumsum(n_edges))
    cuts = np.split(stored.arrays["cuts"].read(), np.cumsum(n_edges))
    scores = np.split(stored.arrays["scores"].read(), np.cumsum(n_edges + 1))
    return [
        NumberColumn(
            name=column["name"],
            position=column["position"],
            transform=column["transform"] and Transform(column["name"], column["transform"]),
            edges=edges[i],
            cuts=cuts[i],
            scores=scores[i],
            examples=np.empty((len(scores[i]), 0)),
            has_gaps=column["has_gaps"],
            is_lumpy=column["is_lumpy"],
        )
        for i, column in enumerate(described)
    ]


def _region_to_json(region: Region) -> dict[str, list[int]]:
    if isinstance(region, Condition):
        return {"condition": [int(region.column), int(region.number)]}
    return {"microclusters": np.flatnonzero(region).tolist()}


def _region_from_json(described: dict[str, list[int]], n_microclusters: int) -> Region:
    if "condition" in described:
        return Condition(*described["condition"])
    return np.isin(np.arange(n_microclusters), described["microclusters"])


def tables_header(tables: Mapping[str, pd.DataFrame]) -> Header:
    """Encode some named frames as bags' ``meta`` is encoded. A store has no empty arrays."""
    described = {}
    arrays: dict[str, Any] = {}
    for name, table in tables.items():
        encoded = encode_meta(table)
        described[name] = encoded.descriptions
        if len(table):
            own = encoded.per_bag.items()
            arrays |= {f"{name}_{key}": (values, (f"{name}_row",)) for key, values in own}
    return {"tables": described}, arrays


def read_tables(stored: Generation) -> dict[str, pd.DataFrame]:
    """Rebuild what ``tables_header`` stored."""
    tables = {}
    for name, columns in stored.attributes["tables"].items():
        arrays: dict[str, Any] = _read_arrays(stored, f"{name}_")
        if not arrays:
            arrays = {f"meta_{i}": np.empty(0, object) for i in range(len(columns))}
        tables[name] = EncodedMeta(columns, arrays, {}).decode(len(arrays["meta_0"]))
    return tables


def _read_arrays(stored: Generation, prefix: str) -> dict[str, np.ndarray]:
    named = stored.arrays.items()
    return {name.removeprefix(prefix): own.read() for name, own in named if name.startswith(prefix)}
