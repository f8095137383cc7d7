import nbformat
import pytest

from tests.support.shared import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_notebook_loads_extension_and_has_no_outputs(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert cells[0].source.startswith("%load_ext workbench")
    assert not any(cell.outputs or cell.execution_count for cell in cells)


@pytest.mark.whole
@each_notebook
def test_notebook_runs_in_empty_directory_and_renders_results(path, tmp_path):
    nbclient = pytest.importorskip("nbclient")
    notebook = nbformat.read(path, 4)
    try:
        nbclient.execute(notebook, cwd=tmp_path, timeout=900)
    except nbclient.exceptions.CellExecutionError as error:
        if "imagenet" in path.stem and "hub" in error.evalue:
            pytest.skip(error.evalue)
        raise
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    # IPython shows a failure to draw as an error, and goes on.
    assert [output for output in outputs if output.output_type == "error"] == []
    assert any("image/svg+xml" in output.get("data", {}).get("text/html", "") for output in outputs)
