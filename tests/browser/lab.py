"""Starting JupyterLab, and working it as a user would."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import textwrap
import tomllib
import urllib.request

import nbformat
from support import ROOT, wait_for

_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},  # so that cells out of view are in the page
}


class Server:
    """It serves `root`, and takes kernellab and its extension from the checkout, whatever is installed."""

    def __init__(self, folder):
        self.root, self.log, self.token = folder / "root", folder / "server.log", secrets.token_hex(16)
        self._folder = folder

    def __enter__(self):
        folder = self._folder
        self.root.mkdir()
        _install_shared_data(folder / "prefix")
        self.reset_settings()
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "IPYTHONDIR": str(folder / "ipython"),
            "JUPYTER_PATH": str(folder / "prefix/share/jupyter"),
            "JUPYTER_CONFIG_PATH": str(folder / "prefix/etc/jupyter"),
            "JUPYTER_CONFIG_DIR": str(folder / "config"),
            "JUPYTER_DATA_DIR": str(folder / "data"),
            "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
            "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
            "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
            "JUPYTER_TOKEN": self.token,
        }
        options = [
            *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--KernelManager.ip=127.0.0.1"),
            *("--expose-app-in-browser", f"--ServerApp.root_dir={self.root}", "--LabApp.extension_manager=readonly"),
            *("--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"),
        ]
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "jupyterlab", *options], cwd=self.root, env=environment, stdout=log, stderr=log
            )
        try:
            wait_for(self._answers)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.terminate()
        try:
            self._process.wait(20)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def api(self, path, method="GET"):
        request = urllib.request.Request(
            f"{self.url}/{path}", method=method, headers={"Authorization": f"token {self.token}"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.loads(response.read() or "null")

    def end_kernels(self):
        for session in self.api("api/sessions"):
            self.api(f"api/sessions/{session['id']}", "DELETE")

    def reset_settings(self):
        shutil.rmtree(self._folder / "settings", ignore_errors=True)
        for plugin, values in _SETTINGS.items():
            self.configure(plugin, values)

    def configure(self, plugin, values):
        """It takes effect when a page is next loaded, and lasts for the test."""
        file = self._folder / "settings" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))

    def _answers(self):
        assert self._process.poll() is None, self.log.read_text()
        try:
            info = json.loads((self._folder / "runtime" / f"jpserver-{self._process.pid}.json").read_text())
            self.url = f"http://127.0.0.1:{info['port']}"
            return bool(info["port"] and self.api("api/status"))
        except (OSError, ValueError):
            return False


def _install_shared_data(prefix):
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    for source, target in wheel.get("shared-data", {}).items():
        (prefix / target).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / source).is_dir() else shutil.copyfile)(ROOT / source, prefix / target)


class Lab:
    """One browser window. `page` is Playwright's, and `errors` are the page's uncaught exceptions."""

    def __init__(self, browser, server):
        self.server, self.errors = server, []
        self.context = browser.new_context(viewport={"width": 1280, "height": 900})
        self.context.set_default_timeout(60_000)
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("dialog", lambda dialog: dialog.accept())  # "Leave this page?"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.context.close()
        self.server.end_kernels()
        self.server.reset_settings()

    def write(self, name, *cells):
        """A notebook of code cells from their sources. A cell that nbformat made goes in as it is."""
        code = nbformat.v4.new_code_cell
        notebook = nbformat.v4.new_notebook(
            cells=[code(textwrap.dedent(cell).strip("\n")) if isinstance(cell, str) else cell for cell in cells],
            metadata={
                "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
                "language_info": {"name": "python", "mimetype": "text/x-python"},
            },
        )
        path = self.server.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, path)
        return path

    def start(self):
        """Load JupyterLab afresh, with only the launcher open."""
        self.page.goto(f"{self.server.url}/lab?reset&token={self.server.token}")
        self.page.wait_for_function("() => window.jupyterapp")
        self.page.evaluate("jupyterapp.restored.then(() => null)")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def open(self, name, kernel=True):
        if not self.page.url.startswith(self.server.url):
            self.start()
        preference = {} if kernel else {"kernelPreference": {"shouldStart": False, "canStart": False}}
        self.command("docmanager:open", path=name, **preference)
        self.page.evaluate("jupyterapp.shell.currentWidget.context.ready")
        if kernel:
            self.page.wait_for_function("() => jupyterapp.shell.currentWidget.sessionContext.session?.kernel")
            self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session.kernel.info")
        self.cells.first.wait_for()

    def reload(self, kernel=True):
        """Load the page again, and open the same notebook from its file. With `kernel=False` its kernel is ended."""
        name = self.path
        self.page.goto("about:blank")
        if not kernel:
            self.server.end_kernels()
        self.open(name, kernel)

    def command(self, command, **arguments):
        """Run one of JupyterLab's commands to its end."""
        self.page.evaluate(
            "([id, args]) => jupyterapp.commands.execute(id, args).then(() => null)", [command, arguments]
        )

    def run_all(self, wait=True):
        if wait:
            self.command("notebook:run-all-cells")
        else:
            self.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")

    def save(self):
        """Returns the notebook as it is in its file."""
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        return nbformat.read(self.server.root / self.path, as_version=4)

    def set_theme(self, theme):
        """`theme` is Light or Dark."""
        self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        self.page.locator(f"body[data-jp-theme-name='JupyterLab {theme}']").wait_for(state="attached")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    @property
    def path(self):
        return self.page.evaluate("jupyterapp.shell.currentWidget.context.path")

    @property
    def cells(self):
        return self.page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-Notebook .jp-Cell")

    @property
    def sources(self):
        return self.page.evaluate(
            "jupyterapp.shell.currentWidget.content.widgets.map(cell => cell.model.sharedModel.getSource())"
        )

    def editor(self, index):
        return self.cells.nth(index).locator(".jp-InputArea .cm-content")

    def output(self, index):
        return self.cells.nth(index).locator(".jp-Cell-outputArea")
