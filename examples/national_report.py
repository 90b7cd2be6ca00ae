"""From North Macedonia's horizons to maps of carbon and texture at standard depths, and a table by region.

    python examples/national_report.py FOLDER [MODEL]

FOLDER holds horizons.csv, sites.csv and covariates/, from the FAO Soil Organic Carbon Mapping Cookbook (MASIS).
"""

import sys
from pathlib import Path

import geopandas as gpd
import pandas as pd
from shapely import box

import xsoilcnn as xs

folder, family = Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else "cnn"
horizons = pd.read_csv(folder / "horizons.csv").merge(pd.read_csv(folder / "sites.csv"), on="ProfID")
horizons = horizons.rename(columns=str.lower)
soil = ["soc", "sand", "silt", "clay"]
layers = xs.harmonize_depths(horizons, profile="profid", top="top", bottom="bottom", values=soil)

# One model for four properties at six depths. Sand, silt and clay are known by name as a composition.
cube = xs.open_predictors(folder / "covariates", categorical=["LCEE10"])
carbon = {"transform": {"soc": "log"}, "target_min": {"soc": 0}, "units": {"soc": "%"}}
model = cube.dsm.fit(layers, soil, model=family, profile="profid", crs="EPSG:4326", n_seeds=1, seeds=5, **carbon)
print(model.scores.xs("native", level="scale")[["n", "ccc", "rmse"]])

maps = cube.dsm.predict(model, bands=["smeared_mean", "pi90_lower", "pi90_upper", "aoa"]).compute()
maps.dsm.to_cog("macedonia")  # soc_0-5cm_smeared_mean.tif, ...

# Any polygons will do, such as a file of municipalities.
parts = {"Pelagonia": box(21.1, 40.95, 21.7, 41.5), "Skopje": box(21.2, 41.8, 21.8, 42.15)}
table = maps.dsm.totals(gpd.GeoSeries(parts, crs="EPSG:4326"), model, area_units="km2")
table.to_csv("macedonia/regions.csv")
print(table.xs(("soc", "0-5cm"), level=["target", "depth"]).to_string())
