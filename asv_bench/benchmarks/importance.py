"""Importance: permutation beside a plain loop, expected gradients beside Captum, and the defaults on a real survey."""

import time

import geopandas as gpd
import numpy as np
import torch

import xsoilcnn as xs
from xsoilcnn._core.tensors import torch_task
from xsoilcnn.learners._torch.network import Network, as_batch

from .common import cpu_seconds, survey, yardstick

POINTS, TRAINING, SIDE = 600, 200, 128
# The plain loop runs fastest in batches of about this many patches.
BATCH = 50


class Deployed:
    """One seed of the network that soilcnn deploys, on 181 layers. Ours is the whole public call, with its checks."""

    timeout = 900
    unit = "times the baseline"

    def setup(self):
        cube = yardstick("continent").Continent().cube(SIDE, SIDE).rio.write_crs("EPSG:3857").compute()
        rng = np.random.default_rng(0)
        rows, columns = 7 + np.array(np.divmod(rng.choice((SIDE - 14) ** 2, POINTS + TRAINING, False), SIDE - 14))
        geometry = gpd.points_from_xy(cube.x[columns], cube.y[rows], crs=cube.rio.crs)
        points = gpd.GeoDataFrame({"soc": rng.gamma(3, 10, len(rows))}, geometry=geometry)
        samples = cube.dsm.prepare(points, "soc", windows=15, transform="log1p").compute()
        config = xs.CNN(**vars(yardstick("network").SHAPES["deployed"][0]), max_epochs=1)
        design = xs.RandomCV(k=2, test_ids=samples["sample"].values[:POINTS])
        self.model = samples.dsm.train(config, resampling=design, n_seeds=1).finalize(seeds=1, cv_plus=False)
        final = self.model._fitted.final
        self.patches = as_batch(final.encoding.encode(samples.patches.sel(predictor=self.model.predictors).values))
        self.network = Network.from_arrays(final.learner, self.patches.shape[1], 1, final.members[0].arrays)
        self.network.requires_grad_(False)

    def track_permutation_speedup(self):
        """The loop runs the same network with its channels last, swaps one channel in place, and scores nothing."""
        patches, donors = self.patches[:POINTS], torch.randperm(POINTS)
        self.model.importance(draws=1, max_rows=8, groups={"all": self.model.predictors[1:]})
        start = time.process_time()
        variables = len(self.model.importance(draws=1).table)
        ours, start = time.process_time() - start, time.process_time()
        with torch_task(), torch.inference_mode():
            for channel in range(patches.shape[1]):
                own = patches[:, channel].clone()
                patches[:, channel] = own[donors]
                torch.cat([self.network(batch) for batch in patches.split(BATCH)])
                patches[:, channel] = own
        theirs = time.process_time() - start
        print(f"{variables} variables in {ours:.1f} s, against {patches.shape[1]} channels in {theirs:.1f} s")
        return theirs / ours

    def track_expected_gradients_speedup(self):
        """100 samples from 200 backgrounds for each of 40 points.

        Captum gets what suits it best: the yardstick's plain network, its channels first, and 25 samples a call.
        """
        from captum.attr import GradientShap

        plain, patches = yardstick("network"), self.patches.contiguous()
        explainer = GradientShap(plain.Network(plain.SHAPES["deployed"][0]).eval().requires_grad_(False))

        def captum():
            with torch_task():
                for patch in 4 * patches[:40].split(1):
                    explainer.attribute(patch, patches[POINTS:], n_samples=25).sum((2, 3))

        method = xs.SHAP("expected_gradients", backgrounds=TRAINING, max_draws=100, tolerance=0, max_rows=40)
        ours, theirs = cpu_seconds(lambda: self.model.importance(method), 1), cpu_seconds(captum, 1)
        print(f"{ours:.1f} s against Captum's {theirs:.1f} s")
        return theirs / ours


class Macedonia:
    """Each method with its defaults, on the model that `fit` gives with its own."""

    params = ["permutation", "context", "context by window", "context by variable", "occlusion", "shap", "sage", "ale"]
    params += ["map of every tenth cell"]
    param_names = ["method"]
    timeout = 900
    unit = "seconds"

    def setup_cache(self):
        s = survey("macedonia")
        return s.cube.dsm.fit(s.points, s.target, **s.options)

    def track_defaults(self, model, method):
        name, _, by = method.partition(" by ")
        start = time.perf_counter()
        if name.startswith("map"):
            survey("macedonia").cube.dsm.explain(model, stride=10).compute()
        else:
            model.importance(name, **({"by": by} if by else {}))
        return time.perf_counter() - start
