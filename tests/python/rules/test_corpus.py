from harness import SWEEPS, long_limit, python_file


@long_limit
def test_a_sample_of_public_libraries_gets_no_finding_and_keeps_its_results():
    libraries = ["pyro", "gpytorch", "pomegranate", "vector_quantize_pytorch"]
    report = python_file(SWEEPS / "corpus/corpus.py", "--jobs=1", *libraries).stdout
    assert report.splitlines()[:4] == [f"{library}: nothing" for library in libraries]
