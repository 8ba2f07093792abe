"""How many threads a call takes by default: what the container, OpenMP and threadpoolctl allow."""

import os
import sys
from typing import ClassVar

import threadpoolctl


def default_threads() -> int:
    """Return the number of threads for `n_jobs=None`."""
    return _cores_within(_Controller.limit or _omp_num_threads())


def _cores_within(limit: int | None) -> int:
    import joblib

    cores: int = joblib.cpu_count()
    return min(cores, limit or cores)


def _omp_num_threads() -> int | None:
    """Read the variable, by which a parallel search gives each worker its share of the cores."""
    value = _OMP_AT_IMPORT if _is_left_by_dask() else os.environ.get("OMP_NUM_THREADS", "")
    return int(value) if value.isdecimal() else None


def _is_left_by_dask() -> bool:
    """Say whether this process has the variables that a local cluster set for its workers.

    Dask sets those that are unset here, so that the workers inherit them, and never removes them.
    """
    if "distributed" not in sys.modules:
        return False
    import multiprocessing

    import dask.config

    variables = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    are_set = all(name in os.environ for name, value in variables.items() if value is not None)
    is_dasks = os.environ.get("OMP_NUM_THREADS") == str(variables.get("OMP_NUM_THREADS"))
    return are_set and is_dasks and multiprocessing.parent_process() is None


class _Controller(threadpoolctl.LibController):
    """Lets `threadpool_limits` treat stagewise's threads as it does OpenMP's.

    threadpoolctl finds a controller through a loaded library. stagewise has none, so it names
    NumPy's, which unlike Numba's is loaded before the first estimator is.
    """

    user_api, internal_api, filename_prefixes = "openmp", "stagewise", ("_multiarray_umath",)
    limit: ClassVar[int | None] = None

    def get_num_threads(self) -> int:
        return default_threads()

    def set_num_threads(self, num_threads: int) -> None:
        # threadpoolctl lifts a limit by setting the number that it read before.
        is_default = num_threads == _cores_within(_omp_num_threads())
        _Controller.limit = None if is_default else max(1, num_threads)

    def get_version(self) -> None:
        return None


_OMP_AT_IMPORT = "" if _is_left_by_dask() else os.environ.get("OMP_NUM_THREADS", "")
threadpoolctl.register(_Controller)
