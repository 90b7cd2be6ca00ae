"""`SoilZones`: a fitted zoning, as users hold it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.display import Summarised, Summary
from xsoilcnn._core.storage import Location, StorageOptions
from xsoilcnn.mixtures.mixture import Membership, Mixture
from xsoilcnn.mixtures.search import grade, plot_bic, ranking
from xsoilcnn.tables.files import TableSource
from xsoilcnn.zones import plots
from xsoilcnn.zones import storage as files
from xsoilcnn.zones.classifier import Classifier
from xsoilcnn.zones.columns import match_columns
from xsoilcnn.zones.settings import Settings
from xsoilcnn.zones.sites import SiteTable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class SoilZones(Summarised):
    """Zones fitted by `soil_zones`. Its tables have one row per input row, in order and under the input's index.

    Attributes
    ----------
    bic
        The BIC of each number of zones and covariance family. Larger wins, and NaN means no fit.
    settings
        The arguments of the call.
    ids, places, values
        The sites' ids and coordinates, if they had any, and their variables after any conversion of units.
    """

    classifier: Classifier
    bic: pd.DataFrame
    settings: Settings
    ids: pd.DataFrame
    places: pd.DataFrame
    values: pd.DataFrame

    @property
    def model(self) -> Mixture:
        """The mixture, with its `family`, `n_components`, `bic` and `loglik`. Component 0 is zone 1."""
        return self.classifier.mixture

    @property
    def n_zones(self) -> int:
        return self.model.n_components

    @property
    def classification(self) -> pd.DataFrame:
        """The id, `zone`, `max_posterior`, `uncertainty` and `uncertain`. A row with a gap has none of them."""
        return self._classification(self.ids, self._membership)

    @property
    def posterior(self) -> pd.DataFrame:
        """Each site's probability of belonging to each zone."""
        return pd.DataFrame(self._membership.posterior.T, self.ids.index, self._numbers, copy=True)

    @property
    def profiles(self) -> pd.DataFrame:
        """Per zone, `n_sites` and each variable's mean, in the variable's own units."""
        counts = (self._membership.component == np.arange(self.n_zones)[:, None]).sum(axis=1)
        means = zone_means(self.values, self._membership).set_axis(self._numbers)
        return pd.concat([pd.Series(counts, self._numbers, name="n_sites"), means], axis=1)

    @property
    def features(self) -> pd.DataFrame:
        """What was clustered."""
        features = self.classifier.features
        return pd.DataFrame(features(self._zoned).T, self.ids.index, features.names)

    @property
    def pca(self) -> pd.DataFrame | None:
        """Per principal component kept: its share of the variance, their running sum, and its loadings."""
        return self.classifier.features.pca

    @property
    def bic_gap(self) -> float:
        """The lead over the next best model, or NaN if there is none."""
        return float(-ranking(self.bic).iloc[:2].diff().iloc[-1])

    def with_threshold(self, threshold: float) -> "SoilZones":
        """The same zones, with the sites whose largest posterior is below `threshold` flagged as uncertain."""
        return replace(self, settings=Settings.of(**vars(self.settings) | {"threshold": threshold}))

    def predict(self, table: TableSource, *, convert_units: bool | None = None) -> pd.DataFrame:
        """Classify new sites, as `classification` does the fitted ones.

        They may be in SoilGrids' stored units or in conventional ones. Where their values cannot tell, an error asks
        for `convert_units`.
        """
        return self._classification(*self._assess(table, convert_units))

    def predict_proba(self, table: TableSource, *, convert_units: bool | None = None) -> pd.DataFrame:
        """The posteriors of new sites."""
        ids, membership = self._assess(table, convert_units)
        return pd.DataFrame(membership.posterior.T, ids.index, self._numbers)

    def _conversion(self, convert_units: bool | None) -> bool | None:
        """Whether to convert new data: as asked, never if the fit did not try to, and else as their values say."""
        return False if convert_units is None and not self.settings.convert_units else convert_units

    def save(self, path: Any, *, overwrite: bool = False, storage_options: StorageOptions = None) -> None:
        """Write one file, whole or not at all, for `load_zones`. It holds the sites' ids, places and values."""
        tables = {"ids": self.ids, "places": self.places, "values": self.values}
        files.save(Location(path, storage_options), self.classifier, self.bic, self.settings, tables, overwrite)

    def plot(self, maps: xr.Dataset | None = None) -> "Figure":
        """Draw the BIC, the profiles and the map: of `maps` if given, and else of the sites if they have places."""
        import matplotlib.pyplot as plt

        panels = 2 + (maps is not None or not self.places.empty)
        figure, axes = plt.subplots(1, panels, figsize=(6 * panels, 5), layout="constrained")
        self.plot_bic(axes[0])
        self.plot_profiles(axes[1])
        if panels == 3:
            self.plot_map(axes[2], maps=maps)
        return figure

    def plot_bic(self, ax: "Axes | None" = None) -> "Axes":
        return plot_bic(self.bic, ax)

    def plot_profiles(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each zone's means, coloured by how far they lie from the overall ones."""
        return plots.plot_profiles(self.profiles, self.values, ax)

    def plot_map(self, ax: "Axes | None" = None, *, maps: xr.Dataset | None = None) -> "Axes":
        """Draw the sites by zone; or the result of ``cube.dsm.zones``, given as `maps`."""
        if maps is not None:
            return plots.plot_raster(maps, self.n_zones, ax)
        if self.places.empty:
            raise ValueError("The sites have no places. Give the table a geometry, or columns x and y or lon and lat.")
        return plots.plot_sites(self.places, self.classification, self.n_zones, ax)

    @property
    def _zoned(self) -> np.ndarray:
        return self.values[list(self.classifier.columns)].to_numpy().T

    @cached_property
    def _membership(self) -> Membership:
        return self.classifier.membership(self._zoned)

    @property
    def _numbers(self) -> pd.Index:
        return pd.RangeIndex(1, self.n_zones + 1, name="zone")

    def _assess(self, table: TableSource, convert_units: bool | None) -> tuple[pd.DataFrame, Membership]:
        sites = SiteTable.read(table, self.settings.id, needs_id=False, names=self.classifier.columns)
        values = sites.values(match_columns(self.classifier.columns, sites.table.columns, "The table"))
        self.classifier.gaps.warn(values, "rows")
        return sites.ids, self.classifier.membership(self.classifier.converted(values, self._conversion(convert_units)))

    def _classification(self, ids: pd.DataFrame, membership: Membership) -> pd.DataFrame:
        certainty = membership.certainty
        return ids.assign(
            zone=pd.array(membership.component + 1, "Int64"),
            max_posterior=certainty,
            uncertainty=1 - certainty,
            uncertain=pd.arrays.BooleanArray(certainty < self.settings.threshold, np.isnan(certainty)),
        )

    def _summary(self) -> Summary:
        model, sites, ranked = self.model, self.classification, ranking(self.bic)
        facts = {
            "Sites": f"{model.n_rows:,} zoned, {sites.zone.isna().sum():,} unclassified, "
            f"{sites.uncertain.sum():,} uncertain (largest posterior below {self.settings.threshold:g})",
            "Features": join_names(self.classifier.features.names),
            "Model": f"{model.family}, BIC {model.bic:.1f}, log-likelihood {model.loglik:.1f}",
            "BIC gap": _lead(ranked) or "no other model was fitted",
        }
        other_counts = [ranked.index[0], *(key for key in ranked.index if key[0] != self.n_zones)]
        if len(other_counts) > 1 and other_counts[1] != ranked.index[1]:
            facts["Other counts"] = _lead(ranked[other_counts])
        if self.n_zones == 1 and len(self.bic) > 1:
            facts["Note"] = "the data give no evidence of more than one zone"
        elif self.n_zones == self.bic.index[-1] and len(self.bic) > 1:
            facts["Note"] = "this is the most zones that were tried, and more may fit better"
        if converted := self.classifier.units.converted:
            facts["Converted"] = f"{join_names(converted)}, from SoilGrids' stored units"
        return Summary(f"xsoilcnn.SoilZones: {_zones(self.n_zones)}", facts, self.profiles)


def zone_means(values: pd.DataFrame, membership: Membership) -> pd.DataFrame:
    """Each column's mean over each zone's sites. For a zone that wins no site, sites weigh by their posteriors."""
    members = membership.component == np.arange(len(membership.posterior))[:, None]
    weights = np.where(members.any(axis=1, keepdims=True), members, np.nan_to_num(membership.posterior))
    sums, counts = (pd.DataFrame(weights @ own.to_numpy(np.float64)) for own in (values.fillna(0), values.notna()))
    return (sums / counts).set_axis(values.columns, axis=1)


def _lead(ranked: pd.Series) -> str:
    if len(ranked) < 2:
        return ""
    gap, (count, family) = ranked.iloc[0] - ranked.iloc[1], ranked.index[1]
    return f"{gap:.1f} ({grade(gap)}) over {family} with {_zones(count)}"


def _zones(count: int) -> str:
    return "1 zone" if count == 1 else f"{count} zones"
