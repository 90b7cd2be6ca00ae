"""The result of cross-validation, from which a model is finalised."""

from collections.abc import Iterable

import pandas as pd
import xarray as xr

from xsoilcnn._display import Summarised, Summary
from xsoilcnn.folds.designs import Design, SpatialCV
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.families import ModelChoice
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.model import Model
from xsoilcnn.training.ensemble import finalize
from xsoilcnn.training.tuning import Tuning, tune

DEFAULT_DESIGN = SpatialCV()


class Run(Summarised):
    """Configurations scored on shared folds, from ``samples.dsm.train``. The test set is untouched."""

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning

    @property
    def plan(self) -> FoldPlan:
        return self._tuning.plan

    @property
    def configs(self) -> dict[str, Learner]:
        """The configurations, by id."""
        return dict(self._tuning.grid)

    @property
    def chosen(self) -> str:
        """The id of the configuration with the highest CCC; the lower MAE breaks a tie."""
        return self._tuning.chosen

    @property
    def scores(self) -> pd.DataFrame:
        """The nine metrics, in native units, of each configuration, fold, seed and target."""
        return self._tuning.scores.copy()

    @property
    def summary(self) -> pd.DataFrame:
        """By configuration, best first: each metric's mean, sd and se over folds, with seeds averaged first."""
        return self._tuning.summary.copy()

    @property
    def predictions(self) -> pd.DataFrame:
        """The chosen configuration's out-of-fold rows, with `observed` and `predicted` in native units."""
        return self._tuning.out_of_fold(self.chosen)

    def finalize(self, seeds: int | Iterable[int] = 10, *, progress: bool | None = None) -> Model:
        """Train the chosen configuration on all rows but the test set, calibrate it, and score the test set.

        Parameters
        ----------
        seeds
            The size of the ensemble, or its seeds. Consecutive seeds stop on different rows.
        progress
            Whether to show a progress bar. By default, in terminals and notebooks.
        """
        return Model(finalize(self._tuning, seeds, progress))

    def _summary(self) -> Summary:
        facts = {
            "Folds": self.plan.design,
            "Rows": f"{len(self.plan.final)} to train and validate, {len(self.plan.test)} frozen for the test",
            "Units": f"{len(self.configs)} configs × {len(self.plan.folds)} folds × {len(self._tuning.seeds)} seeds",
            "Chosen": self.chosen,
        }
        columns = ["target", "ccc", "ccc_se", "nse", "rmse", "mae", "bias", "complexity"]
        return Summary("xsoilcnn.Run", facts, self.summary[columns].head(10))


def train(
    samples: xr.Dataset,
    model: ModelChoice = "cnn",
    *,
    resampling: Design | FoldPlan = DEFAULT_DESIGN,
    tune_length: int = 10,
    n_seeds: int = 3,
    random_state: int = 42,
    clamp: tuple[float | None, float | None] | None = None,
    progress: bool | None = None,
) -> Run:
    """Cross-validate configurations. Each (configuration, fold, seed) is one Dask task.

    Parameters
    ----------
    model
        "cnn", one configuration such as ``xs.CNN(...)``, or a list of them.
    resampling
        A design, or the plan that one made for these samples.
    tune_length
        How many configurations a family's name stands for: its default, then random ones.
    n_seeds
        Repetitions of each configuration in each fold.
    random_state
        The first seed, which also draws the configurations.
    clamp
        The range of predictions, such as (0, 100), with None for an open end. By default they stay at
        or above zero if all training values do.
    progress
        Whether to show a progress bar. By default, in terminals and notebooks.
    """
    return Run(tune(samples, model, resampling, tune_length, n_seeds, random_state, clamp, progress))
