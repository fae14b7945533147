"""Gives each test run a compile cache of its own, which its xdist workers and subprocesses share."""

import os
import shutil
import tempfile


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        folder = tempfile.mkdtemp(prefix="shapewise-tests-")
        os.environ["SHAPEWISE_CACHE_DIR"] = folder
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
