"""The default search beside every unit on soilcnn's schedule."""

import time

import xsoilcnn as xs

from .common import survey

# Narrow networks, so that the baseline ends within the hour. Their width changes both sides alike.
SPACE = {"conv_channels": [(16, 32), (32, 32), (32, 64)], "embedding_dim": [64, 128]}
SOILCNN_SCHEDULE = {"max_epochs": 700, "patience": 90, "plateau_patience": 20, "averaged_epochs": 0}


def search():
    """Twelve configurations × three folds × two seeds on Macedonia."""
    s = survey("macedonia")
    samples = s.cube.dsm.prepare(s.points, s.target, windows=(3, 7), **s.options).load()

    def timed(model, **options):
        start = time.process_time()
        run = samples.dsm.train(model, resampling=xs.SpatialCV(k=3), n_seeds=2, **options)
        seconds, chosen = time.process_time() - start, run.summary.ccc[run.chosen]
        print(f"{len(run.scores)} units in {seconds:.0f} s; chose {run.chosen}, CCC {chosen:.3f}", flush=True)
        return run, seconds, chosen

    ours, our_seconds, our_score = timed("soilcnn", tune_length=12, fixed=SPACE)
    slow = [config.changed(SOILCNN_SCHEDULE) for config in ours.configs.values()]
    theirs, their_seconds, their_score = timed(slow, race=False)
    floor = theirs.noise_floor.median_sd[s.target, "ccc"]
    print(f"noise floor {floor:.3f}")
    return {"speedup": their_seconds / our_seconds, "noise floors gained": (our_score - their_score) / floor}


class Search:
    timeout = 7200

    def setup_cache(self):
        return search()

    def track_speedup(self, result):
        return result["speedup"]

    def track_noise_floors_gained(self, result):
        return result["noise floors gained"]
