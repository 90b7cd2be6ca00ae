"""The command line beside the same job in Python, each in a new process and by the clock.

``python -m benchmarks.commands`` prints the table. The model is a forest with one seed, so that overheads show.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import xsoilcnn as xs

SIZES = {"small": {}, "large": {"size": 2000, "n_profiles": 4000}}
OPEN = "import xsoilcnn as xs; cube = xs.open_predictors('layers', categorical='geology'); "
JOBS = {
    "fit": (
        "fit layers points.csv --target soc --crs EPSG:4326 --categorical geology --model rf --n-seeds 1 --seeds 1",
        "model = cube.dsm.fit('points.csv', 'soc', crs=4326, model='rf', n_seeds=1, seeds=1); model.save('model'); "
        "model.report()",
    ),
    "predict": ("predict layers model", "cube.dsm.predict(xs.load_model('model')).dsm.to_cog('maps')"),
    "zones": ("zones layers --categorical geology", "cube.dsm.zones().dsm.to_cog('zone_maps')"),
}


def seconds_by_job(size):
    cube, profiles = xs.example_landscape(**SIZES[size])
    with tempfile.TemporaryDirectory() as folder:

        def timed(*arguments):
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
            return time.perf_counter() - start

        cube.dsm.to_cog(Path(folder, "layers"))
        profiles.get_coordinates().assign(soc=profiles.soc_stock).to_csv(Path(folder, "points.csv"), index=False)
        return {
            job: {
                "Python": timed("-c", OPEN + script),
                "command": timed("-m", "xsoilcnn", *line.split(), "--out", job),
            }
            for job, (line, script) in JOBS.items()
        }


class Commands:
    params = list(SIZES), list(JOBS), ["Python", "command"]
    param_names = ["size", "job", "interface"]
    timeout = 1800
    unit = "seconds"

    def setup_cache(self):
        return {size: seconds_by_job(size) for size in SIZES}

    def track_seconds(self, results, size, job, interface):
        return results[size][job][interface]


if __name__ == "__main__":
    for size in SIZES:
        for job, seconds in seconds_by_job(size).items():
            print(f"{size:6} {job:8}", *(f"{name} {value:5.1f} s" for name, value in seconds.items()), sep="  ")
