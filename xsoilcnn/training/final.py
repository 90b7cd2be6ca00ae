"""From a tuned configuration to the calibrated ensemble."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd

from xsoilcnn._checks import whole_number
from xsoilcnn.training.choice import Choice
from xsoilcnn.training.ensemble import Ensemble
from xsoilcnn.training.folder import run_resumably
from xsoilcnn.training.report import report_files, shown
from xsoilcnn.training.tables import prediction_table
from xsoilcnn.training.tuning import Tuning, consecutive_seeds
from xsoilcnn.training.units import Outcome, Unit, median_of, raise_first_failure, seeds_for
from xsoilcnn.training.workers import Workers
from xsoilcnn.uncertainty.applicability import Dissimilarity


def finalize(tuning: Tuning, choice: Choice, seeds: Sequence[int], progress: bool | None) -> dict[str, Ensemble]:
    data, plan = tuning.data, tuning.plan
    reserved = np.r_[plan.calibration, plan.test]
    units = {
        (config, seed): (Unit(tuning.grid[config], plan.final, reserved, seed, keeps_member=True), "final")
        for config in choice.configs
        for seed in seeds_for(tuning.grid[config], seeds)
    }
    outcomes = run_resumably(Workers(data, progress), units, tuning.folder, "Training the ensemble")
    raise_first_failure(list(outcomes.values()), "in the final fit")
    encoding = data.encoding(plan.final)
    dissimilarity = Dissimilarity.fit(encoding.encode_table(data.centres), plan.final, plan.folds)
    roles = np.repeat(["calibration", "test"], [len(plan.calibration), len(plan.test)])

    def ensemble_of(config: str, own: list[Outcome]) -> Ensemble:
        held_out = prediction_table(data, reserved, median_of(own, data, plan.final), role=roles, fold=-1)
        return Ensemble(
            data.recipe,
            tuning.grid[config],
            encoding,
            tuple(outcome.member for outcome in own if outcome.member),
            data.clamps(plan.final),
            dissimilarity,
            plan.design,
            pd.concat([tuning.out_of_fold(config), held_out]),
            data.dropped,
            asdict(choice) | {"configs": list(choice.configs), "config": config} | _search_behind(tuning, config),
        )

    ensembles = {c: ensemble_of(c, [o for (own, _), o in outcomes.items() if own == c]) for c in choice.configs}
    for config, ensemble in ensembles.items():
        for name, content in report_files(ensemble).items() if tuning.folder else ():
            tuning.folder.write(f"{config}/{name}", content)  # type: ignore[union-attr]
    return ensembles


def as_seeds(seeds: int | Iterable[int], first: int) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(consecutive_seeds(first, seeds))
    listed = [whole_number("A seed", seed, 0) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds must be a count, or a list of different seeds, not {listed}.")
    return listed


def _search_behind(tuning: Tuning, config: str) -> dict[str, object]:
    """How many configurations competed, and the values that those of `config`'s family tried."""
    family = [learner.parameters() for learner in tuning.grid.values() if learner.family == tuning.grid[config].family]
    tried = {
        name: list(dict.fromkeys(shown(parameters[name]) for parameters in family if name in parameters))
        for name in tuning.grid[config].parameters()
    }
    return {"candidates": len(tuning.grid), "tried": tried}
