"""Recording how a source was read, so that later files can be read alike."""

from typing import TypeVar, cast

from kmedist.data.preprocessing import Indicate, root_mean_square
from kmedist.data.recipes import NO_GROUP, Recipe
from kmedist.read.catalog import FILE, Catalog
from kmedist.read.encoder import BatchEncoder
from kmedist.read.layout import Layout
from kmedist.read.options import ReadOptions
from kmedist.read.screening import constant_measurements
from kmedist.read.survey import Survey

T = TypeVar("T")


def make_recipe(
    catalog: Catalog, survey: Survey, encoder: BatchEncoder, options: ReadOptions
) -> Recipe:
    """The recipe of a reading. Columns take the earlier data's spelling, so that the two match."""
    layout = encoder.layout
    spellings = {catalog.names.find(name): name for name in options.earlier.get("columns") or ()}

    def respelled(by_column: dict[str, T]) -> dict[str, T]:
        return {spellings.get(name, name): value for name, value in by_column.items()}

    first = catalog.sheets[0]
    recipe = Recipe(
        label=options.label,
        label_key=options.label_key,
        keep=options.keep,
        group=options.group or layout.subject,
        subject=layout.subject if options.finds_groups else NO_GROUP,
        bag_weight=options.bag_weight,
        name_pattern=options.name_pattern,
        missing=options.missing,
        na_values=options.na_values,
        entry=options.entry,
        delimiter=options.delimiter,
        decimal=options.decimal or options.earlier.get("decimal"),
        encoding=options.encoding,
        header=options.header,
        names=options.names,
        row_names=options.row_names,
        layout=_what_makes_a_bag(layout, catalog),
        bag=options.bag,
        weight=layout.weight,
        columns=[spellings.get(name, name) for name in layout.features],
        errors=respelled(layout.errors) or None,
        transform=respelled(layout.transform_functions) or None,
        categories=respelled(encoder.preprocessor.categories),
        means=respelled(encoder.preprocessor.means),
        width=None if first.has_header else first.width,
        label_files=options.label_files,
    )
    steps = encoder.preprocessor
    later_keys = {
        "window": options.window,
        "label_from": options.label_from,
        "compensate": options.compensate,
        "dates": respelled(catalog.date_forms),
        "indicated": list(respelled(steps.steps_of(Indicate))),
        "pooled": [spellings.get(name, name) for name in steps.pooled],
        "set_aside": list(
            dict.fromkeys([*options.earlier.get("set_aside", ()), *layout.screened_out])
        ),
        "magnitudes": respelled(_magnitudes(layout, survey)),
        "constant": respelled(constant_measurements(layout, survey, options)),
    }
    # Only what is used is recorded, so that other recipes keep their fingerprints.
    recipe.update(cast(Recipe, {key: value for key, value in later_keys.items() if value}))
    if layout.fills_gaps:
        n_gaps = survey.statistics.gaps.counts
        filled = {name: n_gaps[name] for name in layout.numeric if n_gaps.get(name)}
        recipe["imputed"] = respelled(filled)
    return recipe


def _magnitudes(layout: Layout, survey: Survey) -> dict[str, float]:
    if not layout.transforms:
        return {}
    columns = dict(zip(survey.number_names, survey.sample.numbers.T, strict=True))
    return {
        name: root_mean_square(transform.apply(columns[name]))
        for name, transform in layout.transforms.items()
    }


def _what_makes_a_bag(layout: Layout, catalog: Catalog) -> str:
    if layout.bag is None:
        return "rows"
    key = catalog.derivations.get(layout.bag)
    return "files" if FILE in (key.inputs if key else [layout.bag]) else "column"
