from harness import SWEEPS, long_limit, python_file


@long_limit
def test_a_seeded_slice_of_torchs_own_op_samples_is_unchanged():
    done = python_file(SWEEPS / "opinfo.py", "--ops", 60, "--samples", 3, warm="compiler")
    assert "60 ops" in done.stdout and " 0 differ" in done.stdout


@long_limit
def test_the_written_tests_of_a_sample_of_ops_pass_on_the_cpu():
    assert " passed" in python_file(SWEEPS / "op_tests.py", "--ops", "40", warm="compiler").stdout
