"""The report as an nbconvert format, which puts it in JupyterLab's export menu."""

from pathlib import Path
from typing import Any

from nbconvert.exporters import Exporter


class ReportExporter(Exporter):
    export_from_notebook = "kernellab report"
    output_mimetype = "text/html"

    def _file_extension_default(self) -> str:
        return ".html"

    def from_notebook_node(self, nb: Any, resources: Any = None, **kw: Any) -> tuple[Any, Any]:
        from .page import Origin, report_html  # Jupyter imports every exporter, just to list them

        notebook, resources = super().from_notebook_node(nb, resources, **kw)
        place = resources["metadata"]
        return report_html(notebook, place["name"], Path(place.get("path") or "."), Origin.SAVED), resources
