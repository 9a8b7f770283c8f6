"""JupyterLab or Notebook 7 in headless Chromium, for tests, the benchmark and the screenshot."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=120_000)

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
    "cell-toolbar-extension/plugin": {"showToolbar": False},
}
_EXECUTE = """async (code) => {
  const {kernel} = jupyterapp.shell.currentWidget.sessionContext.session;
  const future = kernel.requestExecute({code});
  let text = "";
  future.onIOPub = ({content}) => (text += content.name === "stdout" ? content.text : "");
  const {content} = await future.done;
  return {text, error: content.status === "ok" ? null : content.traceback.join("\\n")};
}"""
_RUN_CELL = """async (source) => {
  const notebook = jupyterapp.shell.currentWidget.content;
  notebook.model.sharedModel.addCell({cell_type: "code", source, metadata: {trusted: true}});
  notebook.activeCellIndex = notebook.widgets.length - 1;
  await jupyterapp.commands.execute("notebook:run-cell");
  return notebook.widgets.at(-1).model.toJSON().outputs.filter((o) => o.output_type === "error");
}"""


def jupyter_environment(folder):
    """Keeps Jupyter away from the settings and the servers of whoever runs this."""
    for name, values in _SETTINGS.items():
        path = Path(folder, "settings", "@jupyterlab", f"{name}.jupyterlab-settings")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    places = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    return os.environ | {name: str(Path(folder, place)) for name, place in places.items()}


def _listening(folder, log):
    """Jupyter says that it is running a moment before it opens its port."""
    if "is running at" not in log.read_text():
        return None
    try:
        info = json.loads(next(Path(folder, "runtime").glob("jpserver-*.json")).read_text())
    except (StopIteration, json.JSONDecodeError):  # it is not written yet
        return None
    with socket.socket() as probe:
        return None if probe.connect_ex(("127.0.0.1", info["port"])) else info


@contextmanager
def serving(command, folder, cwd):
    """Runs a command that starts JupyterLab, and gives what the server says of itself."""
    log = Path(folder, "server.log")
    with log.open("w") as output:
        server = subprocess.Popen(
            command, env=jupyter_environment(folder), cwd=cwd, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + 120
        while (info := _listening(folder, log)) is None:
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield info
    finally:
        server.terminate()
        server.wait(60)


class Jupyter:
    def __init__(self, browser, info, folder, app):
        self.browser, self.folder, self.app = browser, folder, app
        self._url, self._token, self._numbers = info["url"], info["token"], count()

    @contextmanager
    def notebook(self, name=None, *, width=1280, height=1100, scale=1, kernel=True):
        if name is None:
            name = f"{next(self._numbers)}.ipynb"
            spec = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
            nbformat.write(nbformat.v4.new_notebook(metadata=spec), self.folder / name)
        context = self.browser.new_context(
            viewport={"width": width, "height": height},
            device_scale_factor=scale,
            permissions=["clipboard-read", "clipboard-write"],
        )
        try:
            context.set_default_timeout(120_000)
            workspace = f"lab/workspaces/{secrets.token_hex(4)}/tree"
            place = workspace if self.app == "jupyterlab" else "notebooks"
            url = f"{self._url}{place}/{name}?token={self._token}"
            notebook = Notebook(context.new_page(), url, name, kernel)
            try:
                yield notebook
            finally:
                notebook.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
        finally:
            context.close()


class Notebook:
    def __init__(self, page, url, name, kernel):
        self.page, self.name = page, name
        self.errors, self.requests, self.message_sizes = [], [], []
        page.on("pageerror", self._page_error)
        page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("websocket", lambda socket: socket.on("framereceived", self._received))
        self._url, self._kernel = url, kernel
        self.open()

    def open(self):
        page, kernel = self.page, self._kernel
        page.goto(self._url)
        ready = (
            "sessionContext?.session?.kernel?.status === 'idle'" if kernel else "context?.isReady"
        )
        page.wait_for_function(f"window.jupyterapp?.shell.currentWidget?.{ready}")
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        page.evaluate("jupyterapp.shell.collapseLeft()")

    def cell(self, source):
        """Adds a cell and runs it."""
        errors = self.page.evaluate(_RUN_CELL, source)
        assert not errors, "\n".join(errors[0]["traceback"])

    def value(self, expression):
        """Of a Python expression in the kernel, by way of JSON."""
        result = self.page.evaluate(_EXECUTE, f"print(__import__('json').dumps({expression}))")
        assert not result["error"], result["error"]
        return json.loads(result["text"])

    def theme(self, name):
        theme = f"JupyterLab {name}"
        self.page.evaluate(
            "(theme) => jupyterapp.commands.execute('apputils:change-theme', {theme})", theme
        )
        self.page.wait_for_selector(f'body[data-jp-theme-name="{theme}"]', state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).and_(
            self.page.locator(".ll button")
        )

    def type(self, field, text, *keys):
        """Clicks a field, or the one with that label, and types over what it has. Then `keys`."""
        if isinstance(field, str):
            field = self.page.locator(".ll").get_by_label(field, exact=True)
        field.click()
        self.page.keyboard.press("ControlOrMeta+a")
        self.page.keyboard.type(text)
        for key in keys:
            self.page.keyboard.press(key)

    def download(self, label):
        """Clicks that button, and gives the file's name and where it is."""
        with self.page.expect_download() as event:
            self.button(label).click()
        return event.value.suggested_filename, Path(event.value.path())

    def save(self):
        """By the keyboard."""
        with self.page.expect_response(
            lambda response: response.request.method == "PUT" and self.name in response.url
        ):
            self.page.keyboard.press("ControlOrMeta+s")

    def spot(self, selector, x, y=0.5):
        """The point that lies those shares across and down an element."""
        element = self.page.locator(selector).first
        element.scroll_into_view_if_needed()
        box = element.bounding_box()
        return box["x"] + x * box["width"], box["y"] + y * box["height"]

    def drag(self, selector, start, end, *, release=True):
        self.page.mouse.move(*self.spot(selector, start))
        self.page.mouse.down()
        self.page.mouse.move(*self.spot(selector, end), steps=4)
        if release:
            self.page.mouse.up()

    def answered(self):
        self.page.wait_for_selector('.ll[aria-busy="true"]', state="detached")

    def _page_error(self, error):
        # Notebook 7 raises this one as it loads its settings, also in an empty notebook.
        if "reading 'schema'" not in error.message or "/static/notebook/" not in error.stack:
            self.errors.append(str(error))

    def _received(self, payload):
        self.message_sizes.append(len(payload))


@contextmanager
def jupyter(folder, app="jupyterlab"):
    """`app` is the module that serves it: "jupyterlab", or "notebook" for Notebook 7."""
    root = Path(folder, "notebooks")
    root.mkdir()
    command = [
        *(sys.executable, "-m", app, "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"),
        "--LabApp.extension_manager=readonly",  # the other one asks PyPI for its catalogue
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with serving(command, folder, root) as info, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        try:
            yield Jupyter(browser, info, root, app)
        finally:
            browser.close()
