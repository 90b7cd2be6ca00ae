"""Choosing which configurations to finalise, once, and telling where a run stands."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime

import pandas as pd

from xsoilcnn._core.checks import as_names, join_names
from xsoilcnn._core.display import Summary
from xsoilcnn.training.results import SearchResult

RULES = ("one_se", "rank1")
DEFAULT_RULE = "one_se"
MAX_SUMMARY_ROWS = 10

# A rule, an id, several ids, or None for the frozen choice or else the default rule.
Select = str | Sequence[str] | None


@dataclass(frozen=True)
class Choice:
    """The configurations that ``run.finalize`` selected, and how.

    Attributes
    ----------
    configs : tuple of str
        Their ids.
    rule : {"one_se", "rank1", "manual"}
        The rule that selected them, or "manual" if they were named.
    metric : str
        What the configurations were ranked by.
    time : str
        When the choice was frozen, in ISO 8601.
    """

    configs: tuple[str, ...]
    rule: str
    metric: str
    time: str


class ChoiceStore:
    """Holds the frozen choice of a `search`, in memory and in its folder.

    The choice cannot change, since choosing again after seeing a test score would be choosing on the test set.
    """

    def __init__(self, search: SearchResult) -> None:
        self.search = search
        self._choice: Choice | None = None

    @property
    def choice(self) -> Choice | None:
        """The choice that this process or another has frozen, if any."""
        search = self.search
        if self._choice is None and search.folder:
            stored = search.folder.read_selection(search.grid, search.seeds, search.metric)
            if stored:
                self._choice = Choice(tuple(stored["configs"]), stored["rule"], stored["metric"], stored["time"])
        return self._choice

    @property
    def chosen(self) -> str:
        """The first configuration of the frozen choice, or the default rule's pick if nothing is frozen."""
        choice = self.choice
        return choice.configs[0] if choice else self.search.select_by_rule(DEFAULT_RULE)

    def freeze(self, select: Select) -> Choice:
        """Record the configurations that `select` picks. Later calls may only take some of those."""
        frozen = self.choice
        if frozen and select is None:
            return frozen
        rule, configs = self._resolve(select)
        if frozen:
            if not set(configs).issubset(frozen.configs):
                raise ValueError(
                    f"The selection was frozen as {join_names(frozen.configs)} at {frozen.time}, and cannot change to "
                    f"{join_names(configs)}. To finalise several configurations, name them all in the first call."
                )
            return replace(frozen, configs=configs)

        search = self.search
        self._choice = Choice(configs, rule, search.metric, datetime.now(UTC).isoformat(timespec="seconds"))
        if search.folder:
            search.folder.write_selection(asdict(self._choice), search.grid, search.seeds, search.metric)
        return self._choice

    def _resolve(self, select: Select) -> tuple[str, tuple[str, ...]]:
        """Return the rule and the finished configurations that `select` picks."""
        if select is None:
            select = DEFAULT_RULE
        if isinstance(select, str) and select in RULES:
            return select, (self.search.select_by_rule(select),)
        configs = tuple(dict.fromkeys(as_names(select)))
        if not configs:
            raise ValueError(f"select is empty. Give a rule, or some of {join_names(self.search.grid)}.")
        for config in configs:
            self.search.require_finished(config)
        return "manual", configs


def summarise_run(store: ChoiceStore) -> Summary:
    """Return what a `Run` prints: its folds, its tasks, its choice and its best configurations."""
    search = store.search
    plan = search.plan
    metric = search.metric
    noise = search.noise_floor.median_sd.xs(metric, level="metric").mean()
    chosen_by = f"{store.choice.rule}, frozen" if store.choice else DEFAULT_RULE
    facts = {
        "Folds": plan.design,
        "Rows": f"{len(plan.final)} to train and validate, {len(plan.test)} frozen for the test",
        "Units": f"{len(search.results)}, of which {search.n_failed.sum()} failed",
        "Configurations": f"{len(search.grid)}, of which {search.is_stopped.sum()} were stopped in the race",
        "Noise floor": f"{noise:.3g} {metric} between seeds" if pd.notna(noise) else "not measured",
        "Chosen": f"{store.chosen} ({chosen_by})",
    }
    other_metrics = [name for name in ("nse", "rmse", "mae") if name != metric]
    columns = ["family", "target", metric, f"{metric}_sd", *other_metrics, "map_cost"]
    return Summary("xsoilcnn.Run", facts, search.summary[columns].head(MAX_SUMMARY_ROWS))
