import pytest

pytest.register_assert_rewrite("tests.cluster.cluster", "tests.engine.workloads")
