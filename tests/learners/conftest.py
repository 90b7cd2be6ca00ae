import pytest

from xsoilcnn.learners import registry


@pytest.fixture
def only_built_in_models(monkeypatch):
    """Give a test a registry of its own, without the models that examples or other tests registered."""
    built_in = {name: model for name, model in registry._registry.items() if model.is_built_in}
    monkeypatch.setattr(registry, "_registry", built_in)
