"""docs/guides/coming-from-pygloo.md."""


def test_a_pygloo_program_runs_with_its_import_changed(tensorwire, snippets):
    (tensorwire.folder / "app.py").write_text(*snippets)
    done = tensorwire("run", "-n", 2, "app.py")
    assert (done.returncode, done.stdout.count("[2. 2. 2.]")) == (0, 2), done.stderr
