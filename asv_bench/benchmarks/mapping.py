"""Building a map, and importing the package."""

import xsoilcnn as xs


class Graph:
    """Building a map of 400 tiles, which computes nothing."""

    def setup(self):
        self.model = xs.example_run().finalize(seeds=2)
        self.cube = xs.example_landscape().cube.chunk(4)

    def time_build(self):
        self.cube.dsm.predict(self.model, tile_size=4)

    def track_tasks_per_tile(self):
        return len(self.cube.dsm.predict(self.model, tile_size=4).__dask_graph__()) / 400

    track_tasks_per_tile.unit = "tasks"


def timeraw_import():
    return "import xsoilcnn"
