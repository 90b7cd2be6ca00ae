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
from xsoilcnn.mixtures.bic import grade_bic_gap, plot_bic, rank_models
from xsoilcnn.mixtures.mixture import Membership, Mixture
from xsoilcnn.tables.files import TableSource
from xsoilcnn.zones import plots
from xsoilcnn.zones.classifier import Classifier
from xsoilcnn.zones.columns import match_columns
from xsoilcnn.zones.settings import Settings
from xsoilcnn.zones.sites import SiteTable
from xsoilcnn.zones.storage import write_zones_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class SoilZones(Summarised):
    """Zones fitted by `soil_zones`.

    Its tables of sites have one row per input row, in order and under the input's index.

    Attributes
    ----------
    bic : pandas.DataFrame
        The BIC of each number of zones and covariance family. Larger wins, and NaN means no fit.
    settings : Settings
        The arguments of the call.
    ids : pandas.DataFrame
        The sites' id column, if they had one.
    places : pandas.DataFrame
        The sites' coordinates, if they had any.
    values : pandas.DataFrame
        The sites' variables, after any conversion of units.
    """

    classifier: Classifier
    bic: pd.DataFrame
    settings: Settings
    ids: pd.DataFrame
    places: pd.DataFrame
    values: pd.DataFrame

    @property
    def model(self) -> Mixture:
        """The Gaussian mixture, whose component 0 is zone 1.

        It has `family`, `n_components`, `bic`, `loglik`, `weights`, `means` and `covariances`.
        """
        return self.classifier.mixture

    @property
    def n_zones(self) -> int:
        """The number of zones."""
        return self.model.n_components

    @property
    def classification(self) -> pd.DataFrame:
        """Each site's id, `zone`, `max_posterior`, `uncertainty` and `uncertain`.

        A row with a gap has only its id.
        """
        return self._classification_table(self.ids, self._membership)

    @property
    def posterior(self) -> pd.DataFrame:
        """Each site's probability of belonging to each zone."""
        return pd.DataFrame(self._membership.posterior.T, self.ids.index, self._zone_numbers, copy=True)

    @property
    def profiles(self) -> pd.DataFrame:
        """Each zone's `n_sites` and its mean of each variable, in the variable's own units."""
        n_sites = pd.Series(self._membership.is_member.sum(axis=1), self._zone_numbers, name="n_sites")
        means = zone_means(self.values, self._membership).set_axis(self._zone_numbers)
        return pd.concat([n_sites, means], axis=1)

    @property
    def features(self) -> pd.DataFrame:
        """Each site's features, to which the mixture was fitted."""
        features = self.classifier.features
        return pd.DataFrame(features(self._zoned_values).T, self.ids.index, features.names)

    @property
    def pca(self) -> pd.DataFrame | None:
        """Each principal component's share of the variance, the running sum of those, and its loadings.

        It is None for zones that were fitted without `pca`.
        """
        return self.classifier.features.pca_table

    @property
    def bic_gap(self) -> float:
        """The lead in BIC over the next best model, or NaN if there is none."""
        ranked = rank_models(self.bic)
        return float(ranked.iloc[0] - ranked.iloc[1]) if len(ranked) > 1 else np.nan

    def with_threshold(self, threshold: float) -> "SoilZones":
        """Return the same zones, with another threshold for uncertain sites.

        Parameters
        ----------
        threshold : float
            A site whose largest posterior is below it is flagged as uncertain. It lies between 0 and 1.

        Returns
        -------
        SoilZones
            A copy. Nothing is fitted again.
        """
        arguments = vars(self.settings) | {"threshold": threshold}
        return replace(self, settings=Settings.from_arguments(**arguments))

    def predict(self, table: TableSource, *, convert_units: bool | None = None) -> pd.DataFrame:
        """Classify new sites.

        Parameters
        ----------
        table : pandas.DataFrame or path
            A row per site, with the zoned variables in SoilGrids' stored units or in conventional ones.
        convert_units : bool, optional
            Whether the table holds SoilGrids' stored numbers. By default its values decide. Where they cannot tell,
            an error asks for this argument.

        Returns
        -------
        pandas.DataFrame
            The columns of `classification`, under the table's index.
        """
        ids, membership = self._classify_new_sites(table, convert_units)
        return self._classification_table(ids, membership)

    def predict_proba(self, table: TableSource, *, convert_units: bool | None = None) -> pd.DataFrame:
        """Return each new site's probability of belonging to each zone.

        Parameters
        ----------
        table : pandas.DataFrame or path
            A row per site, with the zoned variables in SoilGrids' stored units or in conventional ones.
        convert_units : bool, optional
            Whether the table holds SoilGrids' stored numbers, as in `predict`.

        Returns
        -------
        pandas.DataFrame
            A column per zone, under the table's index. A row with a gap is NaN.
        """
        ids, membership = self._classify_new_sites(table, convert_units)
        return pd.DataFrame(membership.posterior.T, ids.index, self._zone_numbers)

    def save(self, path: Any, *, overwrite: bool = False, storage_options: StorageOptions = None) -> None:
        """Write one zip file for `load_zones`, whole or not at all.

        The file holds the sites' ids, places and values.

        Parameters
        ----------
        path : str or path-like
            A file's path or URL.
        overwrite : bool, default False
            Whether to replace a file of zones. Nothing else is ever replaced.
        storage_options : dict, optional
            Passed to fsspec for a URL.
        """
        tables = {"ids": self.ids, "places": self.places, "values": self.values, "bic": self.bic}
        write_zones_file(Location(path, storage_options), self.classifier, self.settings, tables, overwrite)

    def plot(self, maps: xr.Dataset | None = None) -> "Figure":
        """Draw the BIC, the profiles and the map side by side.

        Parameters
        ----------
        maps : xarray.Dataset, optional
            The result of ``cube.dsm.zones``. Without it the map shows the sites, or is left out if they have no places.

        Returns
        -------
        matplotlib.figure.Figure
            A new figure.
        """
        import matplotlib.pyplot as plt

        has_map = maps is not None or not self.places.empty
        n_panels = 3 if has_map else 2
        figure, axes = plt.subplots(1, n_panels, figsize=(6 * n_panels, 5), layout="constrained")
        self.plot_bic(axes[0])
        self.plot_profiles(axes[1])
        if has_map:
            self.plot_map(axes[2], maps=maps)
        return figure

    def plot_bic(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each covariance family's BIC against the number of zones.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        return plot_bic(self.bic, ax)

    def plot_profiles(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each zone's means, coloured by how far they lie from the overall ones.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        return plots.plot_profiles(self.profiles, self.values, ax)

    def plot_map(self, ax: "Axes | None" = None, *, maps: xr.Dataset | None = None) -> "Axes":
        """Draw the zones of the sites, or of a cube's cells.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default in a new figure.
        maps : xarray.Dataset, optional
            The result of ``cube.dsm.zones``, to draw in place of the sites.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        if maps is not None:
            return plots.plot_raster(maps, self.n_zones, ax)
        if self.places.empty:
            raise ValueError("The sites have no places. Give the table a geometry, or columns x and y or lon and lat.")
        return plots.plot_sites(self.places, self.classification, self.n_zones, ax)

    @property
    def _zoned_values(self) -> np.ndarray:
        """The values of shape (n_columns, n_sites), without the columns that only number the zones."""
        return self.values[list(self.classifier.columns)].to_numpy().T

    @cached_property
    def _membership(self) -> Membership:
        return self.classifier.membership(self._zoned_values)

    @property
    def _zone_numbers(self) -> pd.Index:
        return pd.RangeIndex(1, self.n_zones + 1, name="zone")

    def _classify_new_sites(self, table: TableSource, convert_units: bool | None) -> tuple[pd.DataFrame, Membership]:
        """Read a table, and return its ids and its sites' membership."""
        classifier = self.classifier
        sites = SiteTable.read(table, self.settings.id, needs_id=False, names=classifier.columns)
        values = sites.values(match_columns(classifier.columns, sites.table.columns, "The table"))
        classifier.gaps.warn_of_guesses(values, "rows")
        values = classifier.converted(values, self.settings.resolve_conversion(convert_units))
        return sites.ids, classifier.membership(values)

    def _classification_table(self, ids: pd.DataFrame, membership: Membership) -> pd.DataFrame:
        max_posterior = membership.max_posterior
        return ids.assign(
            zone=pd.array(membership.component + 1, "Int64"),
            max_posterior=max_posterior,
            uncertainty=1 - max_posterior,
            uncertain=pd.arrays.BooleanArray(max_posterior < self.settings.threshold, mask=np.isnan(max_posterior)),
        )

    def _summary(self) -> Summary:
        model = self.model
        sites = self.classification
        ranked = rank_models(self.bic)
        facts = {
            "Sites": f"{model.n_rows:,} zoned, {sites.zone.isna().sum():,} unclassified, "
            f"{sites.uncertain.sum():,} uncertain (largest posterior below {self.settings.threshold:g})",
            "Features": join_names(self.classifier.features.names),
            "Model": f"{model.family}, BIC {model.bic:.1f}, log-likelihood {model.loglik:.1f}",
            "BIC gap": _describe_lead(ranked, 1) if len(ranked) > 1 else "no other model was fitted",
        }
        # If the runner-up has as many zones, the lead over the best model that has not is told too.
        ranks_of_other_counts = [rank for rank, (count, _) in enumerate(ranked.index) if count != self.n_zones]
        if ranks_of_other_counts and ranks_of_other_counts[0] != 1:
            facts["Other counts"] = _describe_lead(ranked, ranks_of_other_counts[0])

        had_choice_of_counts = len(self.bic) > 1
        if had_choice_of_counts and self.n_zones == 1:
            facts["Note"] = "the data give no evidence of more than one zone"
        elif had_choice_of_counts and self.n_zones == self.bic.index[-1]:
            facts["Note"] = "this is the most zones that were tried, and more may fit better"
        if self.classifier.units.converted:
            facts["Converted"] = f"{join_names(self.classifier.units.converted)}, from SoilGrids' stored units"
        return Summary(f"xsoilcnn.SoilZones: {_describe_count(self.n_zones)}", facts, self.profiles)


def zone_means(values: pd.DataFrame, membership: Membership) -> pd.DataFrame:
    """Return each column's mean over each zone's sites, with a row per zone.

    For a zone that is no site's likeliest, all sites count, weighted by their posteriors.
    """
    is_member = membership.is_member
    has_sites = is_member.any(axis=1, keepdims=True)
    weights = np.where(has_sites, is_member, np.nan_to_num(membership.posterior))
    sums = pd.DataFrame(weights @ values.fillna(0).to_numpy(np.float64))
    weight_sums = pd.DataFrame(weights @ values.notna().to_numpy(np.float64))
    return (sums / weight_sums).set_axis(values.columns, axis=1)


def _describe_lead(ranked: pd.Series, rank: int) -> str:
    """Describe the best model's lead over the model at position `rank`."""
    gap = ranked.iloc[0] - ranked.iloc[rank]
    n_zones, family = ranked.index[rank]
    return f"{gap:.1f} ({grade_bic_gap(gap)}) over {family} with {_describe_count(n_zones)}"


def _describe_count(n_zones: int) -> str:
    return "1 zone" if n_zones == 1 else f"{n_zones} zones"
