"""Choosing what to finalise, once."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

from xsoilcnn._core.checks import as_names, join_names
from xsoilcnn.training.folder import SELECTION
from xsoilcnn.training.results import SearchResult
from xsoilcnn.training.search import frozen_selection, search_record

RULES = ("one_se", "rank1")


@dataclass(frozen=True)
class Choice:
    """The configurations that were selected, by which rule ("one_se", "rank1" or "manual"), and when."""

    configs: tuple[str, ...]
    rule: str
    metric: str
    time: str


class SelectionStore:
    """A run's frozen choice. Choosing again after seeing a test score would be choosing on the test set."""

    def __init__(self, tuning: SearchResult) -> None:
        self._search = tuning
        self._choice: Choice | None = None

    @property
    def choice(self) -> Choice | None:
        tuning, folder = self._search, self._search.folder
        if (
            self._choice is None
            and folder
            and (stored := frozen_selection(folder, tuning.grid, tuning.seeds, tuning.metric))
        ):
            self._choice = Choice(tuple(stored["configs"]), stored["rule"], stored["metric"], stored["time"])
        return self._choice

    @property
    def chosen(self) -> str:
        return self.choice.configs[0] if self.choice else self._search.by_rule("one_se")

    def freeze(self, select: str | Sequence[str] | None) -> Choice:
        tuning, frozen = self._search, self.choice
        if select is None and frozen:
            return frozen
        rule = "one_se" if select is None else select if isinstance(select, str) and select in RULES else "manual"
        configs = tuple(dict.fromkeys(as_names(select or ()))) if rule == "manual" else (tuning.by_rule(rule),)
        for config in configs or [""]:
            tuning.require_finished(config)
        if frozen:
            if not set(configs) <= set(frozen.configs):
                raise ValueError(
                    f"The selection was frozen as {join_names(frozen.configs)} at {frozen.time}, and cannot change to "
                    f"{join_names(configs)}. To finalise several configurations, name them all in the first call."
                )
            return Choice(configs, frozen.rule, frozen.metric, frozen.time)
        self._choice = Choice(configs, rule, tuning.metric, datetime.now(UTC).isoformat(timespec="seconds"))
        if tuning.folder:
            search = search_record(tuning.folder, tuning.grid, tuning.seeds, tuning.metric)
            tuning.folder.write_record(SELECTION, asdict(self._choice) | {"search": search})
        return self._choice
