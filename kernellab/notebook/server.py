"""The Jupyter server's part of the launcher card. It runs in the server's process, so it must not import torch."""

import json
from pathlib import Path
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.services.contents.fileio import FileManagerMixin
from jupyter_server.utils import url_path_join
from tornado import web

from ..errors import BadInput
from ..tutorials import first_tutorial_under


class TutorialsHandler(APIHandler):
    auth_resource = "contents"

    @web.authenticated
    @authorized
    def post(self) -> None:
        if not isinstance(self.contents_manager, FileManagerMixin):
            raise web.HTTPError(501, "This server keeps its notebooks elsewhere than in files. Run `kernellab lab`.")
        root = Path(self.contents_manager.root_dir)
        try:
            first = first_tutorial_under(root)
        except BadInput as error:
            self.set_status(409)
            self.finish(json.dumps({"message": str(error)}))
        else:
            self.finish(json.dumps({"path": first.relative_to(root).as_posix()}))


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    server.web_app.add_handlers(".*", [(url_path_join(server.base_url, "kernellab/tutorials"), TutorialsHandler)])
