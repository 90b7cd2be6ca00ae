"""Cross-validation designs, which decide the rows that train, validate, calibrate and test.

A `Design` (`base`) is a rule. Applied to samples, it finds their `Sites` (`sites`), reserves the test and calibration
rows in a `Partition` (`partition`), and cuts the rest into the folds of a `FoldPlan` (`plan`). The designs are in
`designs`, `spacetime` and `nearest`. The last of these, and `geodist`, compare the samples with the area to be
mapped (`domain`, `matching`, `ward`). `matched` is the design of ``fit``: it draws cells of a cube (`map_cells`), and
matches folds to them in space (`place_folds`) and in time (`time_folds`).
"""
