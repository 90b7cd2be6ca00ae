"""From a table or a cube to ordered zones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.mixtures.mixture import Mixture
from xsoilcnn.mixtures.search import search_mixtures
from xsoilcnn.tables.files import TableSource
from xsoilcnn.tables.summaries import refuse_computed_summary
from xsoilcnn.zones.classifier import Classifier, Features
from xsoilcnn.zones.columns import Column, choose_columns, columns_for, spelled_as
from xsoilcnn.zones.cubes import SoilLayers, even_sample
from xsoilcnn.zones.gaps import Gaps
from xsoilcnn.zones.result import SoilZones, zone_means
from xsoilcnn.zones.settings import MIN_SITES, Settings
from xsoilcnn.zones.sites import SiteTable
from xsoilcnn.zones.soilgrids_units import Units

ROWS_PER_FEATURE = 10
# Under so many rows, noise often wins a zone by a few units of BIC, so more zones need a strong lead.
FEW_ROWS, STRONG_LEAD = 30, 6
# Of a cube's sample. If more turn out to be undeclared nodata, it is drawn again without them.
TOLERATED_LOSS = 0.1


def fit_table(source: TableSource, settings: Settings) -> SoilZones:
    named = [*(settings.variables or ()), *(settings.order_by or ()), *settings.log]
    sites = SiteTable.read(source, settings.id, names=named)
    available = list(sites.table.columns)
    names = choose_columns(available, sites.properties, settings.variables, settings.depths)
    order = _ordering_columns(names, available, settings.order_by)
    values = sites.values(names)
    refuse_computed_summary(sites.table[names])
    gaps = Gaps.fit(names, values, settings.nodata)
    gaps.warn(values, "rows")
    return _fit(sites, gaps, order, settings)


def fit_cube(cube: xr.Dataset, settings: Settings) -> SoilZones:
    if settings.id is not None:
        raise ValueError("id= names a column of a table, and a cube has none. Leave it out.")
    soil = SoilLayers(cube)
    names = choose_columns(soil.names, soil.properties, soil.expand(settings.variables), settings.depths)
    order = _ordering_columns(names, soil.names, soil.expand(settings.order_by))
    read, grid = list(dict.fromkeys([*names, *order])), soil.layers.grid
    stack, size, seed = soil.stack(read), settings.sample_size, settings.random_state
    sample = even_sample(stack, grid, size, seed, lambda cells: cells[: len(names)])
    if not sample.size:
        raise ValueError(
            f"No cell of the cube has all of {join_names(names)}. Leave out the empty ones with variables=."
        )
    values = sample[2 : 2 + len(names)]
    gaps = Gaps.fit(names, values, settings.nodata)
    gaps.warn(values, "sampled cells")
    if np.isnan(gaps.masked(values)).any(axis=0).mean() > TOLERATED_LOSS:
        again = even_sample(stack, grid, size, seed, lambda cells: gaps.masked(cells[: len(names)]))
        sample = again if again.size else sample
    places = pd.DataFrame(sample[:2].T, columns=["lon", "lat"] if grid.crs.is_geographic else ["x", "y"])
    sites = SiteTable(pd.DataFrame(sample[2:].T, columns=read), places[[]], places)
    is_marked = soil.are_converted(read)
    return _fit(sites, gaps, order, settings, is_marked, soil.expand(settings.log))


def _ordering_columns(names: list[str], available: Sequence[str], order_by: Sequence[str] | None) -> list[str]:
    """A zoned variable orders by its zoned depths. Any other column may order too."""
    zoned = {label for own in map(Column.of, names) for label in (own.name, own.variable)}
    pools = ((names if label in zoned else available, [label]) for label in spelled_as(order_by or (), available))
    return list(dict.fromkeys(name for pool in pools for name in columns_for(*pool, "variable in order_by:")))


def _fit(
    sites: SiteTable,
    gaps: Gaps,
    order: list[str],
    settings: Settings,
    is_marked: bool = False,
    log: Sequence[str] | None = None,
) -> SoilZones:
    names, convert = gaps.names, settings.convert_units and not is_marked
    values = gaps.masked(sites.values(names))
    units = Units.fit(names, values, convert)
    values /= units.at_fitting
    features = Features.fit(names, values, replace(settings, log=tuple(log or settings.log)))
    clustered = features(values)
    complete = np.isfinite(clustered).all(axis=0)
    intervals = len(clustered) == 1 and settings.families is None
    mixture, bic = _search(clustered[:, complete].T, features.rounding(values[:, complete]), intervals, settings)
    if intervals and mixture.family == "V":
        # Beyond the fitted values the widest zone wins on both sides, which would put a hot spot in a middle one.
        features = replace(features, limits=np.array([np.nanmin(clustered), np.nanmax(clustered)]))

    table = pd.DataFrame(values.T, sites.table.index, list(names))
    if extra := [name for name in order if name not in names]:
        others = sites.values(extra)
        others = Gaps.fit(extra, others, settings.nodata, zoned=False).masked(others)
        table[extra] = (others / Units.fit(extra, others, convert).at_fitting).T
    keys = (table[order].to_numpy() if order else features.scaled(values).T)[complete]
    mixture = _ordered(mixture, clustered[:, complete], pd.DataFrame(keys), settings)
    return SoilZones(Classifier(gaps, units, features, mixture), bic, settings, sites.ids, sites.places, table)


def _search(
    rows: np.ndarray, rounding: np.ndarray, intervals: bool, settings: Settings
) -> tuple[Mixture, pd.DataFrame]:
    search = partial(
        search_mixtures,
        rows,
        families=settings.families,
        random_state=settings.random_state,
        rounding=rounding,
        least_rows=MIN_SITES,
        intervals=intervals,
    )
    mixture, bic = search(settings.n_components)
    if len(rows) < FEW_ROWS and 0 < mixture.bic - bic.iloc[0].max() < STRONG_LEAD:
        mixture, fewest = search(settings.n_components[0])
        bic = fewest.reindex(bic.index)
    if len(rows) < ROWS_PER_FEATURE * rows.shape[1]:
        warn_user(
            f"{len(rows)} complete rows are few for {rows.shape[1]} features (n < {ROWS_PER_FEATURE}p), so the zones "
            "and their certainty may mean little. Give more sites, choose fewer variables or depths, or pass pca=0.95."
        )
    return mixture, bic


def _ordered(mixture: Mixture, clustered: np.ndarray, keys: pd.DataFrame, settings: Settings) -> Mixture:
    """Number the components by the mean of their standardised (row, key) values."""
    keys = keys.loc[:, keys.nunique() > 1]
    if keys.empty:
        raise ValueError(f"{join_names(settings.order_by or ())} never varies, so it cannot order the zones.")
    scores = zone_means((keys - keys.mean()) / keys.std(), mixture.membership(clustered)).mean(axis=1).to_numpy()
    order = np.argsort(scores, kind="stable")
    return mixture.reordered(order if settings.direction == "high" else order[::-1])
