"""`lit tests/passes/filecheck` runs every file here, with the commands installed beside its Python."""

import os
import sys
import tempfile

import lit.formats

config.name = "shapewise"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.test_exec_root = tempfile.mkdtemp(prefix="shapewise-lit-")
config.environment = os.environ | {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
