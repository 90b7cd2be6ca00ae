import pickle
import threading

from xsoilcnn._core.workers import Caching, _Pickled


class Meddler:
    """Adds to its owner's attributes in the middle of pickling, as a task on another thread would."""

    def __init__(self, owner):
        self.owner = owner

    def __reduce__(self):
        self.owner.cache = 1
        return str, ("sent",)


class Plain:
    pass


class Cached(Caching):
    pass


class WithConnection(Caching):
    _caches_not_pickled = ("connection",)


def test_a_cache_may_fill_while_its_owner_is_pickled():
    owner = Cached()
    owner.first = Meddler(owner)
    owner.second = 2
    assert vars(pickle.loads(pickle.dumps(owner))) == {"first": "sent", "second": 2}


def test_a_shared_object_is_loaded_once_and_passed_on_as_it_was_first_pickled():
    pickled = _Pickled(pickle.dumps(Plain()))
    pickled.load().first = Meddler(pickled.load())
    assert pickled.load() is pickled.load()
    assert vars(pickle.loads(pickle.dumps(pickled)).load()) == {}


def test_caches_that_each_process_builds_are_left_out_and_others_travel():
    owner = WithConnection()
    assert vars(pickle.loads(pickle.dumps(owner))) == {}
    owner.connection = threading.Lock()
    owner.table = [1, 2]
    assert vars(pickle.loads(pickle.dumps(owner))) == {"table": [1, 2]}
    assert "connection" in vars(owner)
