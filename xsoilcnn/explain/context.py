"""Context importance: how far from a point the model reads, and through which window."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, NoReturn, get_args

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_integer, require_choice
from xsoilcnn.cube.tiles import ring_numbers
from xsoilcnn.ensemble.fitted_model import SeedEnsemble
from xsoilcnn.evaluation.metrics import score
from xsoilcnn.explain.centre_regression import CentreRegression
from xsoilcnn.explain.data import Batch, inspector_class
from xsoilcnn.explain.permutation import Permutation, Region, predict_with_regions_hidden
from xsoilcnn.explain.results import Importance, add_label_and_legend, axes_with_rows, draw_bars, sort_by_importance
from xsoilcnn.explain.runner import ImportanceRunner
from xsoilcnn.explain.variables import Variables

if TYPE_CHECKING:
    from matplotlib.axes import Axes

By = Literal["ring", "window", "variable"]

# The columns that make one bar of a plot.
BAR_COLUMNS = ["importance", "lower", "upper", "seed_sd"]
# More rings than this, which a model only averages together, make one band: singly, none would seem to matter.
MAX_SINGLE_RINGS = 7


@dataclass(frozen=True, eq=False, repr=False)
class ContextImportance(Importance):
    """The score that is lost when parts of the patch are hidden.

    Rings and windows are in the table's index, from the centre out. The column `beyond_centre` is the score lost
    when the donor's cells are first shifted to fit the row's centre. The rest of the importance is due to what the
    centre implies anyway, and to the step between the centre and the donor's cells.

    Attributes
    ----------
    scores : pandas.DataFrame
        The nine metrics of the unchanged rows and with each part hidden, averaged over the draws.
    gate : pandas.DataFrame or None
        For a CNN with ``by="window"``: each row's gate, which is 1 for the small window and 0 for the large, and the
        length of each branch's embedding. They are means over the seeds.
    """

    method: "Context"
    scores: pd.DataFrame
    gate: pd.DataFrame | None = None

    def weights(self) -> NoReturn:
        """Refuse to give weights, since the context does not tell how much a predictor matters.

        Raises
        ------
        ValueError
            Always.
        """
        raise ValueError("Context tells where a model reads, not how much a predictor matters. Use 'permutation'.")

    def plot(self, ax: "Axes | None" = None, *, top: int = 20) -> Any:
        """Draw the cost of hiding each ring, each window, or each variable's centre and context.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.
        top : int, default 20
            With ``by="variable"``, how many of the most important variables to draw.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        if self.method.by == "variable":
            table = self.table.head(as_integer("top", top))
            return self._add_title(_draw_grouped_bars(table, self.quantity, ax))

        table = self.table.drop("baseline", errors="ignore")
        y_label = ""
        if self.method.by == "ring":
            labels = [f"{band.Index}: {band.pixels} × {band.per_pixel:.2g}" for band in table.itertuples()]
            table.index = pd.Index(labels)
            y_label = "Pixels × cost of each"
        draw = _draw_grouped_bars if "beyond_centre" in table else draw_bars
        ax = draw(table, self.quantity, ax)
        ax.set_ylabel(y_label)
        return self._add_title(ax)


@dataclass(frozen=True, kw_only=True)
class Context(Permutation):
    """Measure how much the neighbourhood matters, by taking parts of each patch from another row.

    Parameters
    ----------
    max_rows : int or None, default 4000
        The most rows to score. From more, this many are drawn at random. None keeps them all.
    random_state : int, default 42
        The seed of every random draw, such as of rows and of bootstrap replicates.
    metric : {"ccc", "rmse", "mae"}, default "ccc"
        The importance is the CCC that is lost, or the RMSE or MAE that is gained.
    scale : {"native", "modelled"}, default "native"
        Whether to score in the target's own units, or on the scale that it is modelled on.
    draws : int, default 5
        The number of permutations. In none does a row keep its own patch, and all variables meet the same ones.
    within : float, str or array-like of shape (n_samples,), optional
        Take each donor from the row's own stratum, which asks what is added beyond the place or the class. Give a
        block's side in the CRS's units, a column of the points, a categorical predictor, or a label for each sample.
    fill : {"donor", "mean"}, default "donor"
        "mean" writes the training mean instead of a donor's values. That makes a landscape which may not exist.
    by : {"ring", "variable", "window"}, default "ring"
        What to hide. "ring" hides the centre, each ring, and all rings together; rings that only a wide window's
        mean reads make one band. "variable" hides the context and then the centre of each variable. "window"
        replaces what one window reads and leaves the others.
    rings : dict of str to int or list of int, optional
        With ``by="ring"``, bands of your own, such as ``{"near": [1, 2], "far": [3, 4]}``. Ring 0 is the centre.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> xs.example_run().finalize(seeds=1).importance(Context(draws=1)).table.pixels.to_dict()
    {'centre': 1, 'ring_1': 8, 'ring_2': 16, 'ring_3': 24, 'context': 48}
    """

    name = "Context"

    by: By = "ring"
    rings: Mapping[str, int | Iterable[int]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("by", self.by, get_args(By))
        if self.rings is None:
            return
        if self.by != "ring" or not isinstance(self.rings, Mapping) or not self.rings:
            raise ValueError("rings goes with by='ring', and names bands of rings, such as {'near': [1, 2]}.")

    def resolve(self, ensemble: SeedEnsemble, variables: Variables) -> "Context":
        if ensemble.window == 1:
            raise ValueError("This model reads only the centre cell, so it has no context. Train with larger windows.")
        if self.rings:
            _named_bands(self.rings, ensemble.window)  # refuses a band outside the window
        return self

    def measure(self, runner: ImportanceRunner) -> ContextImportance:
        if self.by == "ring":
            return self._by_ring(runner)
        if self.by == "variable":
            return self._by_variable(runner)
        if inspector_class(runner.data.folds[0].ensemble).has_window_inputs:
            return self._by_window_input(runner)
        return self._by_window_cells(runner)

    def _by_ring(self, runner: ImportanceRunner) -> ContextImportance:
        """Hide each band of rings."""
        data = runner.data
        if self.rings:
            bands = _named_bands(self.rings, data.window)
        else:
            side, averaged_windows = data.inspectors[0].reads
            bands = _default_bands(data.window, side, averaged_windows)
        regions = [Region(cells=cells) for cells in bands.values()]
        table, scores = self._score_regions(runner, list(bands), regions)
        table.insert(0, "pixels", [cells.sum() for cells in bands.values()])
        table["per_pixel"] = table.importance / table.pixels
        facts = {}
        if not self.rings:
            facts["Verdict"] = _write_verdict(table.loc["centre"], table.loc["context"])
        return self._build_result(runner, table.rename_axis("band"), scores, facts)

    def _by_variable(self, runner: ImportanceRunner) -> ContextImportance:
        """Hide each variable's context, and then each variable's centre."""
        names = runner.data.variables.names
        is_context = ring_numbers(runner.data.window) > 0
        labels = []
        regions = []
        for part, cells in {"context": is_context, "centre": ~is_context}.items():
            labels += [f"{name}: {part}" for name in names]
            regions += [Region(variable, cells) for variable in range(len(names))]
        by_region, scores = self._score_regions(runner, labels, regions)

        index = pd.Index(names, name="variable")
        context = by_region.iloc[: len(names)].set_axis(index)
        centre = by_region.iloc[len(names) :].set_axis(index)
        table = context.join(_bar_columns_as("centre", centre))
        # The ranks so far counted the centres too.
        table["rank"] = table["rank"].rank(method="min").astype("Int64")
        context_per_pixel = table.importance / is_context.sum()
        table["per_pixel_ratio"] = context_per_pixel / table.centre.where(table.centre > 0)
        facts = {"Hidden": "each variable's context; then, as `centre`, its cell"}
        return self._build_result(runner, sort_by_importance(table), scores, facts)

    def _by_window_input(self, runner: ImportanceRunner) -> ContextImportance:
        """Replace each window's input, for a family that has a separate one for each."""
        windows = runner.data.folds[0].ensemble.learner.used_windows
        names = [f"window_{window}" for window in windows]
        changed = self._predict(runner, partial(_predict_with_windows_replaced, windows))
        table, _ = self._score_variants(runner, names, changed, runner.native)
        scores = _score_all_metrics(runner, names, changed)

        internals = pd.concat(runner.map_batches(_mean_internals, "Reading the gate")).set_axis(
            runner.predictions.index
        )
        facts = {"Hidden": "one window's input, while the others keep theirs"}
        if "gate" in internals:
            facts["Gate"] = f"{internals.gate.mean():.2f} on average, where 1 is {names[0]} and 0 is {names[-1]}"
        gate = None if internals.empty else internals
        return self._build_result(runner, table.rename_axis("window"), scores, facts, gate)

    def _by_window_cells(self, runner: ImportanceRunner) -> ContextImportance:
        """Hide the cells that each window adds to the next smaller one."""
        ensemble = runner.data.folds[0].ensemble
        windows = ensemble.learner.used_windows
        names = [f"window_{window}" for window in windows]
        ring_sides = 2 * ring_numbers(ensemble.window) + 1
        smallest_window = np.searchsorted(windows, ring_sides)
        regions = [Region(cells=smallest_window == index) for index in range(len(windows))]
        table, scores = self._score_regions(runner, names, regions)
        facts = {"Hidden": "the cells that each window adds, as this family has no separate input per window"}
        return self._build_result(runner, table.rename_axis("window"), scores, facts)

    def _score_regions(
        self, runner: ImportanceRunner, names: list[str], regions: list[Region]
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Hide each region, and return the table of importances and that of all metrics.

        Regions that leave the centre cell are hidden a second time with shifted donors, for `beyond_centre`.
        """
        data = runner.data
        middle = data.window // 2
        outer = {}
        for name, region in zip(names, regions, strict=True):
            if region.cells is not None and not region.cells[middle, middle]:
                outer[name] = region
        regressions = [CentreRegression.from_data(data, fold.ensemble.encoding) for fold in data.folds]
        changed = self._predict(runner, partial(_predict_plain_and_shifted, regions, list(outer.values()), regressions))
        plain = changed[: len(names)]
        shifted = changed[len(names) :]

        table, _ = self._score_variants(runner, names, plain, runner.native)
        if outer:
            beyond_centre, _ = self._score_variants(runner, list(outer), shifted, runner.native)
            table = table.join(_bar_columns_as("beyond_centre", beyond_centre))
        return table, _score_all_metrics(runner, names, plain)

    def _build_result(
        self,
        runner: ImportanceRunner,
        table: pd.DataFrame,
        scores: pd.DataFrame,
        facts: dict[str, str],
        gate: pd.DataFrame | None = None,
    ) -> ContextImportance:
        fields = runner.result_fields(self._describe_quantity(runner), **self._facts(runner), **facts)
        return ContextImportance(table, scores=scores, gate=gate, **fields)


@dataclass(frozen=True, kw_only=True)
class Occlusion(Context):
    """Measure `Context` by ring, and lay it out as a report.

    The table has the nine metrics of the unchanged rows and of each hidden band. The summary has a verdict on centre
    against neighbourhood.

    Parameters
    ----------
    max_rows : int or None, default 4000
        The most rows to score. From more, this many are drawn at random. None keeps them all.
    random_state : int, default 42
        The seed of every random draw, such as of rows and of bootstrap replicates.
    metric : {"ccc", "rmse", "mae"}, default "ccc"
        The importance is the CCC that is lost, or the RMSE or MAE that is gained.
    scale : {"native", "modelled"}, default "native"
        Whether to score in the target's own units, or on the scale that it is modelled on.
    draws : int, default 5
        The number of permutations. In none does a row keep its own patch, and all variables meet the same ones.
    within : float, str or array-like of shape (n_samples,), optional
        Take each donor from the row's own stratum, which asks what is added beyond the place or the class. Give a
        block's side in the CRS's units, a column of the points, a categorical predictor, or a label for each sample.
    fill : {"donor", "mean"}, default "donor"
        "mean" writes the training mean instead of a donor's values. That makes a landscape which may not exist.
    by : {"ring"}, default "ring"
        What to hide. An occlusion is always by ring.
    rings : dict of str to int or list of int, optional
        With ``by="ring"``, bands of your own, such as ``{"near": [1, 2], "far": [3, 4]}``. Ring 0 is the centre.
    """

    name = "Occlusion"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("by", self.by, ["ring"])

    def _build_result(
        self,
        runner: ImportanceRunner,
        table: pd.DataFrame,
        scores: pd.DataFrame,
        facts: dict[str, str],
        gate: pd.DataFrame | None = None,
    ) -> ContextImportance:
        columns = ["pixels", *BAR_COLUMNS, "percent", "per_pixel", *table.filter(like="beyond_centre").columns]
        with_baseline = table[columns].reindex(scores.index, fill_value=0)
        report = with_baseline.join(scores).rename_axis("band")
        return super()._build_result(runner, report, scores, facts, gate)


def _named_bands(rings: Mapping[str, int | Iterable[int]], window: int) -> dict[str, np.ndarray]:
    """Return the mask of cells of each band that the user named."""
    ring_of_cell = ring_numbers(window)
    bands = {}
    for name, band in rings.items():
        band_rings = band if isinstance(band, Iterable) else [band]
        cells = np.isin(ring_of_cell, [as_integer("A ring", ring, 0) for ring in band_rings])
        if not cells.any():
            raise ValueError(f"The band {name!r} has no cell in the model's window. Use rings 0 to {window // 2}.")
        bands[str(name)] = cells
    return bands


def _default_bands(window: int, side: int, averaged_windows: Sequence[int]) -> dict[str, np.ndarray]:
    """Return masks of the centre, of the rings, and of all rings together.

    The model reads a patch of `side` cells one by one, and only the means of `averaged_windows`.

    >>> list(_default_bands(31, 7, (1, 3, 9, 31)))
    ['centre', 'ring_1', 'ring_2', 'ring_3', 'ring_4', 'rings_5_to_15', 'context']
    """
    ring_of_cell = ring_numbers(window)
    # The model cannot tell apart the rings between two of these radii.
    radii = set(range(side // 2 + 1))
    radii.update(size // 2 for size in (*averaged_windows, window))

    bands = {"centre": ring_of_cell == 0}
    for inner, outer in pairwise(sorted(radii)):
        if outer - inner > MAX_SINGLE_RINGS:
            bands[f"rings_{inner + 1}_to_{outer}"] = (inner < ring_of_cell) & (ring_of_cell <= outer)
        else:
            for ring in range(inner + 1, outer + 1):
                bands[f"ring_{ring}"] = ring_of_cell == ring
    bands["context"] = ring_of_cell > 0
    return bands


def _predict_plain_and_shifted(
    regions: Sequence[Region],
    outer_regions: Sequence[Region],
    regressions: Sequence[CentreRegression],
    batch: Batch,
    donor_patches: np.ndarray,
) -> Iterator[np.ndarray]:
    """Hide `regions` with the donors as they are, and then `outer_regions` with the donors shifted."""
    yield from predict_with_regions_hidden(regions, batch, donor_patches)
    shifted = regressions[batch.fold].shift_to_centres(donor_patches, batch.cells)
    yield from predict_with_regions_hidden(outer_regions, batch, shifted)


def _predict_with_windows_replaced(
    windows: Iterable[int], batch: Batch, donor_patches: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the batch's predictions with each window in turn reading the donors."""
    for window in windows:
        yield batch.inspector.predict_window_from(batch.cells, batch.coordinates, donor_patches, window)


def _mean_internals(batch: Batch) -> pd.DataFrame:
    """Return the values that tell how the windows were combined for each row, averaged over the seeds."""
    means = {name: values.mean(axis=0) for name, values in batch.inspector.internals(batch.cells).items()}
    return pd.DataFrame(means, index=range(len(batch)))


def _score_all_metrics(runner: ImportanceRunner, names: list[str], changed: np.ndarray) -> pd.DataFrame:
    """Return every metric of the unchanged rows and of each variant, averaged over the draws."""
    baseline_medians = runner.native[:1]
    changed_medians = changed[:, :, 0]
    scores = []
    for medians in [baseline_medians, *changed_medians]:
        by_draw = pd.DataFrame([score(runner.observed, median) for median in medians])
        scores.append(by_draw.mean())
    return pd.DataFrame(scores, index=["baseline", *names])


def _bar_columns_as(name: str, table: pd.DataFrame) -> pd.DataFrame:
    """Return the table's `BAR_COLUMNS`, renamed to `name`, `<name>_lower` and so on."""
    return table[BAR_COLUMNS].add_prefix(f"{name}_").rename(columns={f"{name}_importance": name})


def _write_verdict(centre: pd.Series, context: pd.Series) -> str:
    """Say in words whether the centre or the neighbourhood matters more, from their rows of the table."""
    if context.importance > centre.importance:
        comparison = "The neighbourhood carries more than the centre cell"
    else:
        comparison = "The centre cell carries more than the whole neighbourhood"
    are_apart = centre.lower > context.upper or context.lower > centre.upper
    if not are_apart:
        comparison += ", but their intervals overlap"

    if not context.lower > 0:  # a NaN interval is not clear either
        return f"{comparison}. Hiding the neighbourhood has no clear cost in skill."
    beyond = f"{context.beyond_centre:.2g}" if context.beyond_centre_lower > 0 else "nothing clear"
    return f"{comparison}. Hiding the neighbourhood costs {context.importance:.2g}, and {beyond} beyond the centre."


def _draw_grouped_bars(table: pd.DataFrame, quantity: str, ax: "Axes | None") -> "Axes":
    """Draw for each row the bars that the table has of `centre`, `importance` and `beyond_centre`."""
    styles = {
        "centre": ("centre cell hidden", "#fdb863"),
        "importance": ("context hidden" if "centre" in table else "hidden", "#9ec5e0"),
        "beyond_centre": ("beyond what the centre implies", "#3182bd"),
    }
    columns = [column for column in styles if column in table]
    height = 0.8 / len(columns)
    ax = axes_with_rows(table.index, ax)
    for position, column in enumerate(columns):
        label, colour = styles[column]
        y = np.arange(len(table)) - 0.4 + (position + 0.5) * height
        ax.barh(y, table[column], 0.95 * height, color=colour, label=label)
        prefix = "" if column == "importance" else f"{column}_"
        ax.hlines(y, table[f"{prefix}lower"], table[f"{prefix}upper"], color="black", linewidth=1)
    add_label_and_legend(ax, f"{quantity}, with 95% intervals")
    return ax
