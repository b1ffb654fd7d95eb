from harness import ROOT, python_file


def test_a_seeded_slice_of_torchs_own_op_samples_is_unchanged():
    done = python_file(ROOT / "tools/opinfo_sweep.py", "--ops", 60, "--samples", 3, warm="compiler")
    assert "60 ops" in done.stdout and " 0 differ" in done.stdout
