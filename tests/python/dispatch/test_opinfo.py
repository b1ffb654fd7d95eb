import sys

from harness import ROOT, run


def test_a_seeded_slice_of_torchs_own_op_samples_is_unchanged():
    done = run(sys.executable, ROOT / "tools/opinfo_sweep.py", "--ops", "60", "--samples", "3")
    assert "60 ops" in done.stdout and " 0 differ" in done.stdout
