"""Marks shared by the suites."""

import os

import pytest

# Each starts engines for one more combination of things that other tests cover apart.
extended = pytest.mark.skipif(not os.environ.get("AIS_ALL_TESTS"), reason="set AIS_ALL_TESTS=1")
