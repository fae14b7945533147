"""Gives each test run a compile cache of its own, and hides the user's profile and policy."""

import os
import shutil
import tempfile


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        folder = tempfile.mkdtemp(prefix="shapewise-tests-")
        os.environ["SHAPEWISE_CACHE_DIR"] = folder
        os.environ["SHAPEWISE_PROFILE"] = os.path.join(folder, "no-profile.json")
        os.environ.pop("SHAPEWISE_POLICY", None)
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
