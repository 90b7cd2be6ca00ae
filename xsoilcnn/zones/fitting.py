"""Fit zones to a table or a cube: choose the columns, make features, search the mixtures and number the zones."""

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
from xsoilcnn.zones.classifier import Classifier
from xsoilcnn.zones.columns import choose_columns, find_columns, parse_columns, respell
from xsoilcnn.zones.cubes import SoilLayers
from xsoilcnn.zones.features import Features
from xsoilcnn.zones.gaps import Gaps
from xsoilcnn.zones.result import SoilZones, zone_means
from xsoilcnn.zones.sampling import even_sample
from xsoilcnn.zones.settings import MIN_ZONE_SITES, Settings
from xsoilcnn.zones.sites import SiteTable
from xsoilcnn.zones.soilgrids_units import Units

# With fewer complete rows per feature, the user is warned.
MIN_ROWS_PER_FEATURE = 10
# Under so many rows, noise often wins a zone by a few units of BIC, so more zones need a strong lead.
FEW_ROWS = 30
STRONG_BIC_LEAD = 6
# If a larger share of a cube's sample turns out to be undeclared nodata, the sample is drawn again without it.
MAX_NODATA_SHARE = 0.1


def fit_zones(source: TableSource | xr.Dataset | xr.DataArray, settings: Settings) -> SoilZones:
    """Fit zones to the rows of a table, or to a sample of the cells of a cube or of one layer."""
    if isinstance(source, xr.DataArray):
        return _fit_cube(source.to_dataset(name=source.name or "value"), settings)
    if isinstance(source, xr.Dataset):
        return _fit_cube(source, settings)
    return _fit_table(source, settings)


def _fit_table(source: TableSource, settings: Settings) -> SoilZones:
    mentioned = [*(settings.variables or ()), *(settings.order_by or ()), *settings.log]
    sites = SiteTable.read(source, settings.id, names=mentioned)
    available = list(sites.table.columns)
    names = choose_columns(available, sites.default_columns, settings.variables, settings.depths)
    order_names = _choose_order_columns(names, available, settings.order_by)
    values = sites.values(names)
    refuse_computed_summary(sites.table[names])
    gaps = Gaps.fit(names, values, settings.nodata)
    gaps.warn_of_guesses(values, "rows")
    return _fit_sites(sites, gaps, order_names, settings, convert=settings.convert_units, log=settings.log)


def _fit_cube(cube: xr.Dataset, settings: Settings) -> SoilZones:
    if settings.id is not None:
        raise ValueError("id= names a column of a table, and a cube has none. Leave it out.")
    soil = SoilLayers(cube)
    names = choose_columns(soil.names, soil.default_names, soil.expand_bands(settings.variables), settings.depths)
    order_names = _choose_order_columns(names, soil.names, soil.expand_bands(settings.order_by))
    sites, gaps = _sample_cube(soil, names, order_names, settings)
    convert = settings.convert_units and not soil.has_conventional_units([*names, *order_names])
    return _fit_sites(sites, gaps, order_names, settings, convert=convert, log=soil.expand_bands(settings.log) or ())


def _choose_order_columns(names: list[str], available: Sequence[str], order_by: Sequence[str] | None) -> list[str]:
    """Return the columns that number the zones. A zoned variable counts only at its zoned depths, among `names`."""
    order_names = []
    for label in respell(order_by or (), available):
        is_zoned = any(column.is_called(label) for column in parse_columns(names))
        order_names += find_columns(names if is_zoned else available, [label], "variable in order_by:")
    return list(dict.fromkeys(order_names))


def _sample_cube(
    soil: SoilLayers, names: list[str], order_names: list[str], settings: Settings
) -> tuple[SiteTable, Gaps]:
    """Draw an even sample of the cells that have all `names`. Return it as sites, with what counts as missing."""
    n_zoned = len(names)
    read_names = list(dict.fromkeys([*names, *order_names]))
    grid = soil.layers.grid
    draw_sample = partial(even_sample, soil.stack(read_names), grid, settings.sample_size, settings.random_state)

    sample = draw_sample(mask=lambda cells: cells[:n_zoned])
    if not sample.size:
        raise ValueError(
            f"No cell of the cube has all of {join_names(names)}. Leave out the empty ones with variables=."
        )
    values = sample[2 : 2 + n_zoned]  # After x and y.
    gaps = Gaps.fit(names, values, settings.nodata)
    gaps.warn_of_guesses(values, "sampled cells")

    nodata_share = np.isnan(gaps.mask(values)).any(axis=0).mean()
    if nodata_share > MAX_NODATA_SHARE:
        second_sample = draw_sample(mask=lambda cells: gaps.mask(cells[:n_zoned]))
        if second_sample.size:
            sample = second_sample

    places = pd.DataFrame(sample[:2].T, columns=["lon", "lat"] if grid.crs.is_geographic else ["x", "y"])
    table = pd.DataFrame(sample[2:].T, columns=read_names)
    return SiteTable(table, ids=places[[]], places=places), gaps


def _fit_sites(
    sites: SiteTable, gaps: Gaps, order_names: list[str], settings: Settings, *, convert: bool, log: Sequence[str]
) -> SoilZones:
    """Fit zones to the columns that `gaps` names.

    `convert` and `log` stand in for those of the `settings`, which are kept in the result as the user gave them.
    """
    names = gaps.names
    values = gaps.mask(sites.values(names))
    units = Units.fit(names, values, convert)
    values /= units.fitted_divisors

    features = Features.fit(names, values, replace(settings, log=tuple(log)))
    feature_values = features(values)
    is_complete = np.isfinite(feature_values).all(axis=0)
    complete_features = feature_values[:, is_complete]

    require_intervals = len(feature_values) == 1 and settings.families is None
    rounding = features.rounding_covariance(values[:, is_complete])
    mixture, bic = _choose_mixture(complete_features.T, rounding, require_intervals, settings)
    if require_intervals and mixture.family == "V":
        # Beyond the fitted values the widest zone wins on both sides, which would put a hot spot in a middle one.
        features = replace(features, limits=np.array([np.nanmin(feature_values), np.nanmax(feature_values)]))

    table = pd.DataFrame(values.T, sites.table.index, list(names))
    unzoned_names = [name for name in order_names if name not in names]
    if unzoned_names:
        table[unzoned_names] = _read_unzoned_columns(sites, unzoned_names, settings, convert).T
    order_values = table[order_names].to_numpy() if order_names else features.standardise(values).T
    mixture = _order_components(mixture, complete_features, pd.DataFrame(order_values[is_complete]), settings)

    classifier = Classifier(gaps, units, features, mixture)
    return SoilZones(classifier, bic, settings, sites.ids, sites.places, table)


def _choose_mixture(
    rows: np.ndarray, rounding: np.ndarray, require_intervals: bool, settings: Settings
) -> tuple[Mixture, pd.DataFrame]:
    """Search the mixtures of features of shape (n_rows, n_features), with guards for few rows."""
    n_rows, n_features = rows.shape
    search = partial(
        search_mixtures,
        rows,
        families=settings.families,
        random_state=settings.random_state,
        rounding=rounding,
        min_component_rows=MIN_ZONE_SITES,
        require_intervals=require_intervals,
    )
    mixture, bic = search(settings.n_components)

    lead_over_fewest_zones = mixture.bic - bic.iloc[0].max()
    if n_rows < FEW_ROWS and 0 < lead_over_fewest_zones < STRONG_BIC_LEAD:
        mixture, bic_of_fewest_zones = search(settings.n_components[0])
        bic = bic_of_fewest_zones.reindex(bic.index)
    if n_rows < MIN_ROWS_PER_FEATURE * n_features:
        warn_user(
            f"{n_rows} complete rows are few for {n_features} features (n < {MIN_ROWS_PER_FEATURE}p), so the zones "
            "and their certainty may mean little. Give more sites, choose fewer variables or depths, or pass pca=0.95."
        )
    return mixture, bic


def _read_unzoned_columns(sites: SiteTable, names: list[str], settings: Settings, convert: bool) -> np.ndarray:
    """Return the masked and converted values of columns that only number the zones."""
    values = sites.values(names)
    values = Gaps.fit(names, values, settings.nodata, is_zoned=False).mask(values)
    return values / Units.fit(names, values, convert).fitted_divisors


def _order_components(
    mixture: Mixture, feature_values: np.ndarray, order_values: pd.DataFrame, settings: Settings
) -> Mixture:
    """Sort the components by their sites' mean of the standardised `order_values`, which has a row per site."""
    order_values = order_values.loc[:, order_values.nunique() > 1]
    if order_values.empty:
        raise ValueError(f"{join_names(settings.order_by or ())} never varies, so it cannot order the zones.")
    standardised = (order_values - order_values.mean()) / order_values.std()
    scores = zone_means(standardised, mixture.membership(feature_values)).mean(axis=1)
    ascending = np.argsort(scores.to_numpy(), kind="stable")
    return mixture.reorder(ascending if settings.direction == "high" else ascending[::-1])
