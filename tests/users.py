"""Runs a command without root's right to ignore the modes of files."""

import os
import shutil

import pytest


def as_an_ordinary_user(command):
    if os.geteuid() != 0:
        return command
    if not shutil.which("setpriv"):
        pytest.skip("setpriv is not installed")
    # The user keeps one capability, to read an interpreter that may be in root's home.
    reading = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
    return ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *reading, *command]
