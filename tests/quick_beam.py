"""The tests run some thousand pipelines in their own process, so Beam is made quick there too."""

import bz2
import functools
import sys
import types

from apache_beam.internal import cloudpickle_pickler
from apache_beam.runners.worker import statecache

from recordmill.runners.quick_beam import remember_answers


def remember_what_beam_asks_again():
    remember_answers()
    cloudpickle_pickler.bz2 = types.SimpleNamespace(
        compress=functools.lru_cache(1000)(lambda data, compresslevel: bz2.compress(data, 1)),
        decompress=functools.lru_cache(1000)(bz2.decompress),
    )
    # Weighing a side input for Beam's cache walks every module, and TensorFlow has thousands.
    statecache.get_deep_size = sys.getsizeof
