"""Sand, silt and clay of Ebergötzen, in five layers.

    python examples/texture.py FOLDER [MODEL]

FOLDER holds eberg.csv, eberg_grid100.tif and eberg_grid25.tif: the Ebergötzen data of the R package plotKML.
"""

import sys
from pathlib import Path

import pandas as pd

import xsoilcnn as xs

folder, family = Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else "cnn"
grids = [folder / "eberg_grid100.tif", folder / "eberg_grid25.tif"]
# HBTSOLx is itself a soil map, and half empty.
cube = xs.open_predictors(grids, categorical=["PRMGEO6", "LNCCOR6"], like=grids[0]).drop_vars("HBTSOLx")

# The file has a set of columns for each of the layers A to E.
names = {"UHDICM": "top", "LHDICM": "bottom", "SNDMHT": "sand", "SLTMHT": "silt", "CLYMHT": "clay"}
layers = pd.wide_to_long(pd.read_csv(folder / "eberg.csv"), list(names), "ID", "layer", sep="_", suffix="[A-E]")
layers = layers.rename(columns=names).reset_index()

model = cube.dsm.fit(layers, ["sand", "silt", "clay"], model=family, profile="ID", crs="EPSG:31467", n_seeds=1, seeds=5)
print(model.scores.xs("native", level="scale")[["n", "ccc", "rmse"]])

texture = cube.dsm.predict(model, bands="smeared_mean").smeared_mean.compute()
whole = texture.sum("target", skipna=False)
print(f"The parts sum to between {whole.min():.2f} and {whole.max():.2f}.")
panels = texture.plot.imshow(
    row="target", col="depth", size=2.2, aspect=1.1, vmin=0, cbar_kwargs={"label": "Share (%)"}
)
panels.set_titles("{value}")
panels.set_axis_labels("", "")
panels.axs[0, 0].set(xticks=[], yticks=[])
for ax in panels.axs.flat:
    ax.set_aspect("equal")
panels.fig.savefig("texture.png")
