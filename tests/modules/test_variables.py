"""The GPU tests of variables, run on the stand-in."""

import standin


def test_on_the_stand_in():
    standin.run_pytest("tests/gpu/test_variables.py", expected_skips=["the stand-in cannot do this"])
