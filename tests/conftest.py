import gc
import os
from pathlib import Path

# As the command does. Two test processes fill two cores, and threads inside an op would only wait for each other.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings

import tff_ad  # noqa: F401  Sets TensorFlow's environment before any test imports it.

# As the command does, before any test imports TensorFlow.
gc.set_threshold(50_000, 20, 20)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Whatever needs the real data, a consortium, a whole study or Ray is long."""
    for item in items:
        if {"real_data", "hospitals", "study", "on_ray"} & set(item.fixturenames):
            item.add_marker("long")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    # One for both test processes, so that each synthetic cohort is made and prepared once.
    own = tmp_path_factory.getbasetemp()
    os.environ["TFF_AD_CACHE"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")
    # Otherwise the key that hashes DICOM PatientIDs would be created in the developer's home directory.
    os.environ["TFF_AD_KEY_FILE"] = os.environ["TFF_AD_CACHE"] + ".key"
    # Without bytecode on disk, each command that a test starts would compile TensorFlow again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(autouse=True)
def plots_only_where_asked_for(request, monkeypatch):
    """Drawing takes a third of a short run. Commands, shared runs and tests marked `plots` still draw."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("tff_ad.reports.pages.render", lambda summary, curves: [])


@pytest.fixture(scope="session", autouse=True)
def compiled_once():
    """Runs on the default engine share compiled processes, as a study's do. Commands still compile their own."""
    from tff_ad.runs.process_cache import RunCache

    with RunCache() as shared, pytest.MonkeyPatch.context() as patch:
        process = RunCache.process

        def kept(own, task, classes, features, settings, streams):
            plain = settings.engine in ("local", "sites") and (settings.device, settings.workers) == ("auto", None)
            installed = not (settings.keras_model or settings.aggregator or ":" in settings.algorithm)
            cache = shared if plain and installed and settings.model in ("small", "default") else own
            return process(cache, task, classes, features, settings, streams)

        patch.setattr(RunCache, "process", kept)
        patch.setattr("tff_ad.runs.process_cache._KEPT", 30)
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder with mri/ and speech-parkinson/."""
    if not os.environ.get("TFF_AD_TEST_DATA"):
        pytest.skip("TFF_AD_TEST_DATA does not name the real data")
    return Path(os.environ["TFF_AD_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def phantoms(private_cache):
    return synthetic_folder("mri")


@pytest.fixture(scope="session")
def voices(private_cache):
    return synthetic_folder("speech")


def synthetic_folder(task):
    """Tests must not change it."""
    from tff_ad.cohorts.sources import list_files
    from tff_ad.settings import DataSettings
    from tff_ad.task import load_task

    return list_files(load_task(DataSettings(task=task)), "synthetic").root
