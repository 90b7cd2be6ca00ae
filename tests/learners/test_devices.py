"""The CUDA paths, on a GPU if there is one, and always on a simulated one that checks where each tensor lives."""

import dask
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import xsoilcnn as xs
from tests.helpers import TINY, assert_same_map, quick_fit, with_holes, with_random_weights
from xsoilcnn.applicability import distances

GPU = torch.device("cuda")


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def names_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class SimulatedGPU(TorchFunctionMode):
    """Computes on the processor, and refuses what CUDA would: mixing devices, and NumPy views of GPU memory."""

    n_layers_run = 0

    @property
    def was_used(self):
        return self.n_layers_run > 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        inputs = args[:1] if name == "__deepcopy__" else (args, kwargs)
        tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
        is_on_gpu = any(map(on_gpu, tensors))
        is_sent_to_gpu = any(map(names_gpu, [*args, *kwargs.values()]))
        if name in {"_parse_to", "__set__", "_has_compatible_shallow_copy_type", "device"} and not is_on_gpu:
            return function(*args, **kwargs)
        if is_on_gpu and name in {"device", "is_cpu"}:
            return GPU if name == "device" else False
        assert not (is_on_gpu and name in {"numpy", "__array__"}), "a GPU tensor was read as an array"
        if is_on_gpu and name not in {"__getitem__", "__set__", "_has_compatible_shallow_copy_type", "copy_"}:
            assert all(on_gpu(tensor) for tensor in tensors if tensor.ndim), f"{name} mixes devices"
        self.n_layers_run += is_on_gpu and name in {"conv2d", "linear"}
        args = ["cpu" if names_gpu(value) else value for value in args]
        result = function(*args, **{key: "cpu" if names_gpu(value) else value for key, value in kwargs.items()})
        if name == "cpu" or (name == "to" and is_sent_to_gpu and not is_on_gpu):
            result = result.clone()
        for tensor in tree_leaves(result) if (is_on_gpu or is_sent_to_gpu) and name != "cpu" else ():
            if isinstance(tensor, torch.Tensor):
                tensor.untyped_storage().on_gpu = True
        return result


class RealGPU:
    """Notes whether the code inside it took GPU memory beyond what was held before."""

    was_used = False

    def __enter__(self):
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats()
        self.bytes_before = torch.cuda.memory_allocated()

    def __exit__(self, *error):
        self.was_used = torch.cuda.max_memory_allocated() > self.bytes_before


@pytest.fixture(params=["simulated", "real"] if torch.cuda.is_available() else ["simulated"])
def gpu(request, monkeypatch):
    monkeypatch.setattr(distances, "MIN_VALUES", 0)
    monkeypatch.setattr(distances, "MIN_WORK", 0)
    if request.param == "simulated":
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with dask.config.set(scheduler="synchronous"):
        yield SimulatedGPU() if request.param == "simulated" else RealGPU()


@pytest.mark.parametrize(("padding", "pool"), [("valid_large", "gap"), ("same", "gap"), ("valid_large", "flatten")])
def test_a_gpu_gives_the_same_map(gpu, cube, points, padding, pool):
    config = xs.CNN((3, 7), (5, 5), True, True, padding, embedding_dim=6, embed_pool=pool, max_epochs=1, context=(5,))
    model = with_random_weights(quick_fit(cube, points, model=config))
    cube = with_holes(cube, 0)
    samples = cube.dsm.prepare(points, "soc", windows=7).load()
    with gpu:
        maps = cube.dsm.predict(model, device="cuda", probe=False).compute()
        rows = model.predict(samples, device=GPU)
    assert_same_map(maps, cube.dsm.predict(model, probe=False).compute())
    assert_same_map(rows, model.predict(samples))
    assert gpu.was_used


@pytest.mark.parametrize("config", [TINY, xs.MLP(max_epochs=2), xs.Stack().changed({"cnn__max_epochs": 2})])
def test_a_gpu_trains_the_same_model(gpu, cube, points, config):
    with gpu:
        from_gpu = quick_fit(cube, points, model=config, device="cuda")
    from_cpu = quick_fit(cube, points, model=config)
    np.testing.assert_allclose(from_gpu.predictions.predicted, from_cpu.predictions.predicted, rtol=1e-2)
    assert gpu.was_used


def test_work_on_the_processor_does_not_pass_for_work_on_the_gpu(gpu, cube, points):
    with gpu:
        quick_fit(cube, points)
    assert not gpu.was_used


def test_the_simulation_catches_a_tensor_left_behind():
    with SimulatedGPU(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2).to("cuda") + torch.ones(2)


def test_bad_devices_are_refused_at_once(cube, points, model):
    with pytest.raises(ValueError, match="finds . GPUs here. Leave device out"):
        cube.dsm.predict(model, device="cuda:99")
    with pytest.raises(ValueError, match="device must be 'cpu', 'cuda'"):
        quick_fit(cube, points, device="gpu")
    with pytest.raises(ValueError, match="precision must be one of"):
        cube.dsm.predict(model, precision="float16")


def test_the_users_torch_settings_change_nothing_and_are_restored(cube, model):
    exact = cube.dsm.predict(model, tile_size=30).compute()
    threads = torch.get_num_threads()
    products = torch.backends.mkldnn.matmul
    before = torch.backends.mkldnn.matmul.fp32_precision
    products.fp32_precision = "bf16"
    try:
        assert_same_map(cube.dsm.predict(model, tile_size=30).compute(), exact, 0, 0)
        assert (torch.get_num_threads(), products.fp32_precision) == (threads, "bf16")
    finally:
        products.fp32_precision = before
    assert torch.backends.cudnn.allow_tf32
    assert not torch.backends.cudnn.deterministic
