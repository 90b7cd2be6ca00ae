"""Soil zones: the components of a Gaussian mixture that is fitted to a table of sites or to a cube.

Start at `fitting.fit_zones`. It reads a table (`sites`) or a sample of a cube (`cubes`, `sampling`), and chooses the
`columns`. The values lose their undeclared nodata (`gaps`), are put in conventional units (`soilgrids_units`) and
become `features`, to which the mixture is fitted. A `classifier.Classifier` holds those four steps. Users get it
inside a `result.SoilZones`, and `maps` applies it to a cube.

Values have the shape (n_columns, n_rows) unless a docstring says otherwise: a row is a site or a cell.
"""
