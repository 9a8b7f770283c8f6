"""Run a command where Ray can reach nothing: `python -m tests.remote.isolated COMMAND...`.

By default Ray listens on the machine's outward address and queries cloud metadata addresses. The
command gets a network namespace that has only loopback, and a PID namespace, whose processes the
kernel ends when the command ends. Where these cannot be made, the command runs without them, and
the variable named by `REASON` says why.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

REASON = "LLMLAB_NO_NAMESPACE"
BOOTSTRAP = "ray_bootstrap_config.yaml"  # with this in HOME, Ray skips the metadata queries
SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, nodes then take the loopback address
}
_NAMESPACES = ["--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
# The shell stays as the namespace's first process, which reaps orphans, and outlasts a Ctrl-C.
_INIT = 'trap : INT; ip link set lo up || exit; "$@"; exit $?'


class NoNamespace(Exception):
    """This machine does not let the namespaces be made."""


def wrapper():
    """The words that, put before a command, run it in new namespaces."""
    if missing := [name for name in ("setpriv", "unshare", "ip") if not shutil.which(name)]:
        raise NoNamespace(f"{', '.join(missing)} not found (util-linux and iproute2, on Linux)")
    as_user = ["--user", "--map-root-user"]
    for privilege in ([], as_user) if os.geteuid() == 0 else (as_user,):
        # --pdeathsig and --kill-child end the namespace even if this process gets SIGKILL.
        words = ["setpriv", "--pdeathsig", "KILL", "unshare", *privilege, *_NAMESPACES]
        words += ["sh", "-c", _INIT, "isolated"]
        trial = subprocess.run([*words, "true"], capture_output=True, text=True)
        if trial.returncode == 0:
            return words
    raise NoNamespace(trial.stderr.strip() or f"unshare exited with {trial.returncode}")


def environment(folder):
    """The command's variables. Its home and Ray's files go in `folder`."""
    (home := folder / "home").mkdir()
    (home / BOOTSTRAP).write_text("{}\n", "utf-8")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in (REASON, "RAY_ADDRESS") and not name.lower().endswith("_proxy")
    }
    return {
        **inherited,
        **SETTINGS,
        "HOME": str(home),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": str(folder),
        # Hugging Face, numba and matplotlib find their caches by this, unless told another place.
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "HF_HUB_OFFLINE": "1",
    }


def run(command):
    """The command's exit code, or 128 plus the number of the signal that ended it."""
    try:
        words = wrapper()
    except NoNamespace as error:
        # Without the second variable, many of Ray's functions start a cluster if there is none.
        env = {**os.environ, REASON: str(error), "RAY_ENABLE_AUTO_CONNECT": "0"}
        os.execvpe(command[0], command, env)
    # Not under TMPDIR, which may be long: the path of a socket is limited to 107 bytes.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
        unshare = subprocess.Popen([*words, *command], env=environment(Path(folder)))
        received = []

        def end(number, _frame):
            """Kill the first process. `unshare` then returns once the namespace is empty."""
            received.append(number)
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in psutil.Process(unshare.pid).children() or [unshare]:
                    process.kill()

        signal.signal(signal.SIGTERM, end)
        signal.signal(signal.SIGHUP, end)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the command too
        code = unshare.wait()
    if received:
        return 128 + received[0]
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: python -m tests.remote.isolated COMMAND...")
    sys.exit(run(sys.argv[1:]))
