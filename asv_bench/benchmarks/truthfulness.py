"""What the default model says about its map, beside the truth and beside its rivals.

``python -m benchmarks.truthfulness [parts] [--fields N] [--quick]`` prints each figure beside its target. A case is one
fit. Each is kept in ``--folder``, so a run resumes, and ``--show`` prints what is finished while another is running.
"""

import argparse
import json
import logging
import math
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import dask
import numpy as np
import pandas as pd
import shapely
from scipy.spatial import KDTree

import xsoilcnn as xs

from .common import RASTER_SURVEYS, data_folder, raster_survey, yardstick

FIRST_SEED = 100
N_PROFILES = 300
# The name of each design's method of a landscape.
DESIGNS = {"even": "uniform", "clustered": "clustered", "roads": "along_roads"}
# The number of idle layers, and whether the survey covers the driver's whole range.
IDLE_CASES = {"11 idle": (11, False), "40 idle": (40, False), "40 idle, even": (40, True)}
# Totals are checked with the map cut into this many regions along each side.
REGIONS_ACROSS = (1, 2, 5)
AMAZON_SCORED_CELLS = 3000
AMAZON_CLUSTERS = 20
AMAZON_CLUSTER_METRES = 20_000
# A survey is cut into fifths. As many are held out as give this many rows for each of `--fields`.
HELD_OUT_ROWS_PER_FIELD = 35
HOLD_OUTS = {"random": xs.RandomCV, "blocks": xs.SpatialCV}
PROBABILITIES = np.arange(1, 40) / 40
THREAD_VARIABLES = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"]


class Case(NamedTuple):
    """One fit: a part of the benchmark, a design within it, and the number of the field or the hold-out."""

    part: str
    design: str
    number: int

    @property
    def name(self):
        return f"{self.part} {self.design} {self.number}".replace(",", "").replace(" ", "-")


class Bench(NamedTuple):
    """Where results are kept, and which model is fitted."""

    folder: Path
    quick: bool = False

    def fit(self, cube, points, target, **options):
        if self.quick:
            members = {"forest": xs.ContextForest(60), "kernel_ridge": xs.KernelRidge()}
            options |= {"model": xs.Stack(members=members), "n_seeds": 1, "seeds": 1, "cv_plus": False}
        return cube.dsm.fit(points, target, **options)

    def result_path(self, case):
        return self.folder / ("quick" if self.quick else "default") / f"{case.name}.json"

    def rival(self, case, predict):
        """A rival's predictions, which outlast any change to our model."""
        path = self.folder / "rivals" / f"{case.name}.json"
        if not path.exists():
            write_json(path, predict().tolist())
        return np.array(json.loads(path.read_text()))


def write_json(path, content):
    """Write a file whole or not at all, so that a stopped run leaves none in part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}")
    unfinished.write_text(json.dumps(content, default=float))
    unfinished.replace(path)


# Measures


def rmse(errors):
    """The root of the errors' mean square."""
    return math.sqrt(np.mean(np.square(errors)))


def is_covered(bands, truth):
    """A flat mask of the cells whose 90% interval holds the truth."""
    return (bands.pi90_lower.values.ravel() <= truth) & (truth <= bands.pi90_upper.values.ravel())


def measure_claims(bench, case, model, bands, surveyed, scored):
    """The claims of a model against the truth. Both tables have `x`, `y`, the soil `z` and the covariates."""
    truth = scored.z.to_numpy()
    true_rmse = rmse(bands.ensemble_median.values.ravel() - truth)
    covered = is_covered(bands, truth)
    places = surveyed[["x", "y"]].to_numpy()
    new_places = scored[["x", "y"]].to_numpy()
    distances, _ = KDTree(places).query(new_places)

    def gaussian_process():
        known, new = (rows[model.predictors].to_numpy(float) for rows in (surveyed, scored))
        return yardstick("rivals").gaussian_process(known, places, surveyed.z.to_numpy(float), new, new_places)

    return {
        "claimed / true RMSE": model.scores.xs("cv", level="role").rmse.iloc[0] / true_rmse,
        "coverage": covered.mean(),
        "coverage, far fifth": covered[distances >= np.quantile(distances, 0.8)].mean(),
        "RMSE / Gaussian process": true_rmse / rmse(bench.rival(case, gaussian_process) - truth),
        "inside the AOA": bands.aoa.values.mean(),
    }


def measure_totals(model, maps, soil):
    """The share of regions whose interval covers their true mean, for each way to cut the map."""
    west, south, east, north = maps.rio.bounds()
    shares = {}
    for across in REGIONS_ACROSS:
        rows, columns = np.indices((across, across)).reshape(2, -1)
        x = np.linspace(west, east, across + 1)
        y = np.linspace(north, south, across + 1)
        table = maps.dsm.totals(list(shapely.box(x[columns], y[rows + 1], x[columns + 1], y[rows])), model)
        side = len(soil) // across
        true_means = soil.reshape(across, side, across, side).mean(axis=(1, 3)).ravel()
        is_inside = (table.mean_lower <= true_means) & (true_means <= table.mean_upper)
        shares[f"totals covered, {across} x {across}"] = is_inside.mean()
    return shares


# Simulated landscapes


def landscape(case):
    """The simulated landscape that has the case's number."""
    return yardstick("truth").Landscape(FIRST_SEED + case.number)


def survey_and_map(bench, case, land, soil, **options):
    """The cells that the case's design samples, the model of them, and its map."""
    cells = getattr(land, DESIGNS[case.design])(N_PROFILES)
    model = bench.fit(land.cube(), land.survey(soil, cells), "z", **options)
    return cells, model, land.cube().dsm.predict(model).compute()


def plain_field(bench, case):
    """The claimed error, the intervals and the totals, for a soil with normal errors."""
    land = landscape(case)
    soil = land.plain()
    cells, model, maps = survey_and_map(bench, case, land, soil)
    table = land.cube().assign(z=(("y", "x"), soil)).to_dataframe(["y", "x"]).reset_index()
    return measure_claims(bench, case, model, maps, table.iloc[cells], table) | measure_totals(model, maps, soil)


def noisy_zone(bench, case):
    """The coverage where the soil is noisy, and where it is quiet."""
    land = landscape(case)
    soil, is_noisy = land.patchy_noise()
    _, _, maps = survey_and_map(bench, case, land, soil)
    covered = is_covered(maps, soil.ravel()).reshape(soil.shape)
    return {"coverage, noisy zone": covered[is_noisy].mean(), "coverage, quiet zone": covered[~is_noisy].mean()}


def skewed_soil(bench, case):
    """The mean, the intervals and the totals, for a log-normal soil."""
    land = landscape(case)
    soil = land.skewed()
    _, model, maps = survey_and_map(bench, case, land, soil, transform="log")
    measures = {"mapped / true mean": maps.smeared_mean.values.mean() / soil.mean()}
    return measures | {"coverage": is_covered(maps, soil.ravel()).mean()} | measure_totals(model, maps, soil)


def idle_layers(bench, case):
    """The share inside the AOA, when one layer among many drives the soil."""
    n_idle, is_even = IDLE_CASES[case.design]
    land = landscape(case)
    soil, cells, is_extrapolated = land.one_driver(n_idle, N_PROFILES)
    model = bench.fit(land.cube(), land.survey(soil, land.uniform(N_PROFILES) if is_even else cells), "z")
    inside = land.cube().dsm.aoa(model).aoa.values
    if is_even:
        return {"inside the AOA": inside.mean()}
    return {"extrapolated, inside the AOA": inside[is_extrapolated].mean()}


# Biomass that is known at every cell


@cache
def amazon():
    """The cube, and a table of the cells that have the truth `z` and every covariate."""
    folder = data_folder() / "data/amazon_agb"
    cube = xs.open_predictors(folder / "covariates.tif").load()
    (truth,) = xs.open_predictors(folder / "agb.tif").values()
    cube = cube.where(truth.notnull().values)
    return cube, cube.assign(z=truth.variable).drop_vars("spatial_ref").to_dataframe().dropna().reset_index()


def amazon_sample(bench, case):
    """The claims of a model of one sample, at cells drawn from the whole basin."""
    cube, cells = amazon()
    rng = np.random.default_rng(FIRST_SEED + case.number)
    chances = None
    if case.design == "clustered":
        places = cells[["x", "y"]].to_numpy()
        distances, _ = KDTree(rng.choice(places, AMAZON_CLUSTERS)).query(places)
        chances = np.exp(-((distances / AMAZON_CLUSTER_METRES) ** 2) / 2)
        chances /= chances.sum()
    surveyed = cells.iloc[rng.choice(len(cells), N_PROFILES, replace=False, p=chances)]
    scored = cells.iloc[rng.choice(len(cells), AMAZON_SCORED_CELLS, replace=False)]
    model = bench.fit(cube, surveyed[["x", "y", "z"]], "z", crs=cube.rio.crs)
    samples = cube.dsm.prepare(scored[["x", "y", "z"]], "z", windows=model.windows, crs=cube.rio.crs)
    return measure_claims(bench, case, model, model.predict(samples), surveyed, scored)


# Real surveys


@cache
def prepared_survey(name):
    """A survey with its cube in memory, and the cell under each usable point."""
    cube, points, target, options = raster_survey(name)
    cube = cube.load()
    samples = cube.dsm.prepare(points, target, windows=1, **options).load()
    return cube, points.loc[samples["sample"].values], target, options, samples


def quantile_forest(samples, modelled, train, test):
    """As SoilGrids: the quantiles of a forest on the cell under each point."""
    centres = samples.patches.sel(patch_y=0, patch_x=0).to_pandas()
    classes = centres.columns[samples.predictor_type.values == "categorical"]
    table = pd.get_dummies(centres, columns=list(classes)).to_numpy(float)
    forest = yardstick("rivals").quantile_forest(table[train], modelled[train])
    return forest.predict(table[test], quantiles=PROBABILITIES.tolist())


def score_distribution(observed, quantiles, lower, upper):
    """The CRPS from quantiles at `PROBABILITIES`, and the score and coverage of the 90% interval."""
    excess = observed[:, None] - quantiles
    pinball = np.maximum(PROBABILITIES * excess, (PROBABILITIES - 1) * excess)
    interval = xs.coverage(observed, lower, upper).iloc[0]
    return {"CRPS": 2 * pinball.mean(), "interval score": interval.interval_score, "coverage": interval.coverage}


def quantile_band(probability):
    """The name of a quantile's band, such as q02p5."""
    whole, tenths = divmod(round(1000 * probability), 10)
    return f"q{whole:02}p{tenths}" if tenths else f"q{whole:02}"


def survey_hold_out(bench, case):
    """Both models' scores on one held-out fifth, on the modelled scale."""
    name, _, hold_out = case.design.rpartition(", ")
    cube, points, target, options, samples = prepared_survey(name)
    plan = HOLD_OUTS[hold_out](k=5, test_frac=0, random_state=FIRST_SEED).plan(samples)
    train, test = list(plan.split())[case.number]
    to_modelled = np.log if options.get("transform") else np.asarray
    observed = to_modelled(samples[target].values.astype(float))

    model = bench.fit(cube, points.iloc[train], target, **options)
    held_out = cube.dsm.prepare(points.iloc[test], target, windows=model.windows, **options)
    names = [*map(quantile_band, PROBABILITIES), "pi90_lower", "pi90_upper"]
    bands = model.predict(held_out, bands=names)
    *quantiles, lower, upper = (to_modelled(bands[band].values.astype(float)) for band in names)
    ours = score_distribution(observed[test], np.transpose(quantiles), lower, upper)
    predicted = to_modelled(model.predict(held_out, bands="ensemble_median").ensemble_median.values.astype(float))
    ours["MSE"] = rmse(predicted - observed[test]) ** 2
    forest = bench.rival(case, partial(quantile_forest, samples, observed, train, test))
    theirs = score_distribution(observed[test], forest, forest[:, 1], forest[:, -2])
    # The mean of evenly spaced quantiles is the forest's mean, but for the far tails.
    theirs["MSE"] = rmse(forest.mean(axis=1) - observed[test]) ** 2
    return {"rows": len(test)} | ours | {f"forest's {measure}": value for measure, value in theirs.items()}


# Running the cases

PARTS = {
    "plain": plain_field,
    "zones": noisy_zone,
    "skewed": skewed_soil,
    "idle": idle_layers,
    "amazon": amazon_sample,
    "surveys": survey_hold_out,
}


def count_cases(part, n_fields, all_designs):
    """The number of fits for each design of a part."""
    if part == "idle":
        return dict.fromkeys(IDLE_CASES, max(1, n_fields // 3))
    if part == "amazon":
        return dict.fromkeys(["even", "clustered"], max(1, n_fields // 2))
    if part != "surveys":
        return dict.fromkeys(DESIGNS if all_designs or part == "plain" else ["even"], n_fields)
    counts = {}
    for name in RASTER_SURVEYS:
        _, points, target, _ = raster_survey(name)
        n_fifths = math.ceil(HELD_OUT_ROWS_PER_FIELD * n_fields / (points[target].count() / 5))
        counts |= {f"{name}, {hold_out}": min(n_fifths, 5) for hold_out in HOLD_OUTS}
    return counts


def list_cases(parts, n_fields, all_designs=False):
    """All designs advance together, so a run that is stopped has some of each."""
    progress = {}
    for part in parts:
        for design, count in count_cases(part, n_fields, all_designs).items():
            progress |= {Case(part, design, number): number / count for number in range(count)}
    return sorted(progress, key=progress.get)


def run_case(bench, case):
    """Fit and keep one case, and return a line for the log. A failure leaves the other cases to run."""
    logging.disable(logging.WARNING)
    start = time.process_time()
    try:
        with warnings.catch_warnings(), dask.config.set(scheduler="synchronous"):
            warnings.simplefilter("ignore", xs.XsoilcnnWarning)
            measures = PARTS[case.part](bench, case)
    except Exception:
        return f"{case.name} FAILED\n{traceback.format_exc()}"
    seconds = time.process_time() - start
    write_json(bench.result_path(case), measures | {"CPU seconds": seconds})
    return f"{case.name}: {seconds:.0f} s"


def run_cases(bench, cases, n_processes):
    """Run the cases that are not finished, on processes of one thread each."""
    waiting = [case for case in cases if not bench.result_path(case).exists()]
    if not waiting:
        return
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    with multiprocessing.get_context("spawn").Pool(n_processes) as pool:
        for n_done, line in enumerate(pool.imap_unordered(partial(run_case, bench), waiting), 1):
            print(f"[{n_done}/{len(waiting)}] {line}", flush=True)
        pool.close()
        pool.join()


def finished_results(bench, cases):
    """A row for each finished case."""
    paths = {case: bench.result_path(case) for case in cases}
    return pd.DataFrame(
        [case._asdict() | json.loads(path.read_text()) for case, path in paths.items() if path.exists()]
    )


# The figures and their targets


def target_range(part, design, measure):
    """The lowest and highest value that a figure may have, or None if it is only for information."""
    if measure == "coverage" and part in {"plain", "amazon"}:
        return (0.87, 0.93) if design == "clustered" else (0.88, 0.92)
    if measure == "inside the AOA":
        return (0.9, 1) if design.endswith("even") else None
    if measure == "RMSE / Gaussian process":
        return (0, 1.02) if part == "plain" else None
    if measure.startswith("totals"):
        return 0.85, 0.95
    if measure.endswith("/ quantile forest") and not measure.startswith("RMSE"):
        return (0, 0.95) if design == "geometric mean" else (0, 1.01)
    return {
        "claimed / true RMSE": (0.93, 1.07),
        "coverage, far fifth": (0.85, 1),
        "coverage, noisy zone": (0.84, 0.95),
        "coverage, quiet zone": (0.84, 0.95),
        "mapped / true mean": (0.98, 1.02),
        "extrapolated, inside the AOA": (0, 0.1),
    }.get(measure)


def field_figures(results):
    """Yield the mean of each measure over the fields of a design, with its standard error."""
    for (part, design), rows in results.groupby(["part", "design"], sort=False):
        measures = rows.drop(columns=[*Case._fields, "CPU seconds"]).dropna(axis=1)
        for measure, values in measures.items():
            yield part, design, measure, len(values), values.mean(), values.sem()


def survey_figures(results):
    """Yield each survey's scores over the forest's, pooled over its held-out rows, and their geometric means."""
    ratios = {"CRPS": [], "interval score": [], "RMSE": []}
    for design, rows in results.groupby("design", sort=False):
        for measure, by_survey in ratios.items():
            column = "MSE" if measure == "RMSE" else measure
            ratio = (rows.rows @ rows[column]) / (rows.rows @ rows[f"forest's {column}"])
            by_survey.append(math.sqrt(ratio) if measure == "RMSE" else ratio)
            yield "surveys", design, f"{measure} / quantile forest", len(rows), by_survey[-1], np.nan
        yield "surveys", design, "coverage", len(rows), np.average(rows.coverage, weights=rows.rows), np.nan
    for measure, values in ratios.items():
        if values:
            mean = np.exp(np.log(values).mean())
            yield "surveys", "geometric mean", f"{measure} / quantile forest", len(results), mean, np.nan


def figures(results):
    """Every figure beside its target."""
    is_survey = results.part == "surveys"
    rows = []
    for *label, n_fits, value, error in [*field_figures(results[~is_survey]), *survey_figures(results[is_survey])]:
        limits = target_range(*label)
        target = ""
        verdict = ""
        if limits is not None:
            target = "{:g} to {:g}".format(*limits)
            verdict = "met" if limits[0] <= value <= limits[1] else "MISSED"
        rows.append([*label, n_fits, value, error, target, verdict])
    columns = ["part", "design", "measure", "fits", "value", "se", "target", "verdict"]
    return pd.DataFrame(rows, columns=columns).set_index(columns[:3])


class Truthfulness:
    """The figures for asv: of the plain fields by design, and of the other parts."""

    timeout = 4 * 3600

    def setup_cache(self):
        cases = list_cases(PARTS, 10)
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(Path(folder))
            for case in cases:
                print(run_case(bench, case))
            return figures(finished_results(bench, cases))

    def track_plain(self, table, design, measure):
        return table.value["plain", design, measure]

    track_plain.param_names = ["design", "measure"]
    track_plain.params = [
        list(DESIGNS),
        ["claimed / true RMSE", "coverage", "coverage, far fifth", "RMSE / Gaussian process", "totals covered, 5 x 5"],
    ]

    def track_over_quantile_forest(self, table, measure):
        return table.value["surveys", "geometric mean", f"{measure} / quantile forest"]

    track_over_quantile_forest.param_names = ["measure"]
    track_over_quantile_forest.params = ["CRPS", "interval score"]

    def track_targets_missed(self, table):
        return int((table.verdict == "MISSED").sum())


def main():
    """Run the cases that the command line asks for, and print their figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--fields", type=int, default=10, help="fields for each design; the other parts scale with it")
    parser.add_argument("--quick", action="store_true", help="fit a stack without the CNN")
    parser.add_argument(
        "--all-designs", action="store_true", help="run zones and skewed on every design, not only even"
    )
    parser.add_argument("--only", default="", help="only the cases whose name holds this, such as meuse")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()) / "xsoilcnn-truthfulness")
    parser.add_argument("--rerun", action="store_true", help="forget our results for these cases, but not the rivals'")
    parser.add_argument("--show", action="store_true", help="print what is finished, and run nothing")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(PARTS):
        parser.error(f"The parts are {', '.join(PARTS)}.")

    logging.disable(logging.WARNING)
    bench = Bench(arguments.folder, arguments.quick)
    cases = list_cases(arguments.parts or PARTS, arguments.fields, arguments.all_designs)
    cases = [case for case in cases if arguments.only in case.name]
    if arguments.rerun:
        for case in cases:
            bench.result_path(case).unlink(missing_ok=True)
    try:
        if not arguments.show:
            run_cases(bench, cases, arguments.processes)
    finally:
        results = finished_results(bench, cases)
        print(f"{len(results)} of {len(cases)} cases are finished, in {bench.folder}.")
        if len(results):
            print(figures(results).to_string(float_format="{:.3f}".format, na_rep=""))
            print("CPU minutes:", (results.groupby("part")["CPU seconds"].sum() / 60).round(1).to_dict())


if __name__ == "__main__":
    main()
