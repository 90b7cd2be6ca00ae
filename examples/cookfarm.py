"""Soil moisture on the Cook farm: why validation must match the job, after the CAST tutorial.

    python examples/cookfarm.py FOLDER [--out cookfarm.png]

FOLDER holds cookfarm.parquet and predictors_2012-03-25.tif: the loggers and rasters of Gasch et al. (2015,
doi:10.1016/j.spasta.2015.04.001), as distributed with the R package CAST.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

import xsoilcnn as xs

PREDICTORS = ["DEM", "BLD", "TWI", "Precip_cum", "cday", "MaxT_wrcc", "Precip_wrcc", "Northing", "Easting", "NDRE.M"]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("--out", type=Path, default=Path("cookfarm.png"))
arguments = parser.parse_args()

# Two weeks of daily readings at 30 cm.
readings = pd.read_parquet(arguments.folder / "cookfarm.parquet")
readings = readings[(readings.altitude == -0.3) & readings.Date.between("2012-03-25", "2012-04-07")]
place = {"x": "Easting", "y": "Northing", "crs": "EPSG:26911"}
samples = xs.from_table(readings, "VW", PREDICTORS, time="Date", units="m3 m-3", **place)

# Random folds leave each logger's other days in training, so they say little about a new place.
forest = xs.RandomForest()
new_places = xs.SpaceTimeCV(space="SOURCEID", k=5, test_frac=0)
runs = {
    "random": samples.dsm.train(forest, resampling=xs.RandomCV(k=5, test_frac=0), n_seeds=1),
    "leave-location-out": samples.dsm.train(forest, resampling=new_places, n_seeds=1),
}

# Selecting on those folds drops predictors that only identify a logger. Its score also made the choice,
# so it is somewhat flattering.
selection = samples.dsm.select_features(forest, resampling=new_places, within_se=True)
runs["leave-location-out, selected"] = selection.train()
for name, run in runs.items():
    print(f"{name:30} R² {run.summary.r2.item():.2f}  RMSE {run.summary.rmse.item():.3f}")
print("Selected:", ", ".join(selection.selected))

# The published raster has these two bands under each other's names.
cube = xs.open_predictors(arguments.folder / "predictors_2012-03-25.tif")
cube = cube.rename(Precip_cum="MaxT_wrcc", MaxT_wrcc="Precip_cum")

figure, (*maps, search) = plt.subplots(1, 3, figsize=(17, 4), layout="constrained")
for ax, title, run in zip(maps, ["All predictors", "Selected predictors"], list(runs.values())[1:], strict=True):
    moisture = cube.dsm.predict(run.finalize(seeds=3), bands="ensemble_median").ensemble_median
    moisture.plot.imshow(ax=ax, vmin=0.25, vmax=0.45, cmap="YlGnBu", cbar_kwargs={"label": "Water content"})
    ax.set(title=f"{title}, 25 March 2012", xlabel="Easting", ylabel="Northing", aspect="equal")
selection.plot(search)
figure.savefig(arguments.out)
