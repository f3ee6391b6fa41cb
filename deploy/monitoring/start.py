"""Start Prometheus and Grafana on loopback for a live run. Ctrl-C ends both."""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from qfleet import QfleetError, Run

_HERE = Path(__file__).resolve().parent
_PACKAGED_PLUGINS = Path("/var/lib/grafana/plugins-bundled")  # where deb and rpm move them


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", metavar="RUN", type=Run, help="a run folder")
    parser.add_argument("--prometheus-port", metavar="N", type=int, default=9090)
    parser.add_argument("--grafana-port", metavar="N", type=int, default=3000)
    parser.add_argument("--no-grafana", action="store_true")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qfleet-monitor-")))
        address = f"127.0.0.1:{options.prometheus_port}"
        commands = [_prometheus(options.run, folder, address)]
        urls = [f"Prometheus: http://{address}"]
        if not options.no_grafana:
            commands.append(_grafana(folder, options.grafana_port))
            urls.append(f"Grafana: http://127.0.0.1:{options.grafana_port}")
        settings = {
            "QFLEET_PROMETHEUS_URL": f"http://{address}",
            "QFLEET_GRAFANA": str(_HERE / "grafana"),
        }
        for command in commands:
            server = stack.enter_context(subprocess.Popen(command, env=os.environ | settings))
            stack.callback(server.terminate)
        print(*urls, sep="\n", flush=True)
        os.wait()
        raise QfleetError("A server has ended. Its reason is above.")


def _prometheus(run: Run, folder: Path, address: str) -> list[str]:
    status = run.status()
    if not (run.is_live() and status["dashboard_url"]):
        raise QfleetError(f"{run.path} has no live Ray dashboard.")
    (folder / "auth_token").write_bytes(_token(status["token_path"]))
    config = (_HERE / "prometheus.yml").read_text()
    config = config.replace("http://127.0.0.1:8265", status["dashboard_url"])
    (folder / "prometheus.yml").write_text(config)
    return [
        _find("prometheus"),
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'prometheus'}",
        f"--web.listen-address={address}",
        "--log.level=warn",
    ]


def _token(path: str | None) -> bytes:
    """The private Ray's, or else the one that this user's Ray commands use."""
    if path:
        return Path(path).read_bytes()
    asked = subprocess.run([_find("ray"), "get-auth-token"], capture_output=True)
    if asked.returncode:
        raise QfleetError("Ray finds no token here. Set RAY_AUTH_TOKEN_PATH to the cluster's.")
    return asked.stdout


def _grafana(folder: Path, port: int) -> list[str]:
    program = Path(_find("grafana")).resolve()
    home = _grafana_home(program)
    if (home / "bin" / "grafana").exists():  # a package puts only a wrapper on the path
        program = home / "bin" / "grafana"
    return [
        *(str(program), "server"),
        f"--homepath={home}",
        f"--config={_HERE / 'grafana' / 'grafana.ini'}",
        f"cfg:server.http_port={port}",
        *(f"cfg:paths.{name}={folder / name}" for name in ("data", "logs", "plugins")),
        *_data_source_settings(home),
    ]


def _grafana_home(program: Path) -> Path:
    prefix = program.parents[1]
    for home in (prefix, prefix / "share" / "grafana"):  # a tarball's, and a package's
        if (home / "conf" / "defaults.ini").exists():
            return home
    raise QfleetError(f"Grafana's conf/defaults.ini is neither in {prefix} nor in {home}.")


def _data_source_settings(home: Path) -> list[str]:
    """From Grafana 13.2 on, the data source for Prometheus is a plugin."""
    for bundled in (home / "data" / "plugins-bundled", _PACKAGED_PLUGINS):
        if os.access(bundled / "prometheus" / "plugin.json", os.R_OK):
            return [f"cfg:paths.bundled_plugins={bundled}"]
    if (home / "public" / "app" / "plugins" / "datasource" / "prometheus" / "plugin.json").exists():
        return []
    print("This Grafana lacks the plugin for Prometheus, so it will download its default plugins.")
    return ["cfg:plugins.preinstall_disabled=false", "cfg:plugins.preinstall_sync=prometheus"]


def _find(program: str) -> str:
    if found := shutil.which(program):
        return found
    raise QfleetError(f"{program} is not on PATH.")


if __name__ == "__main__":
    try:
        main()
    except QfleetError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass
