"""Compiles web_export/ into disco_py/_web/ for every wheel and editable install."""

import shutil
import subprocess
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

OLDEST_NODE = 20


class WebBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, object]) -> None:
        npm = _find_npm()
        install = ["ci", "--include=dev", "--ignore-scripts", "--no-audit", "--no-fund"]
        for arguments in (install, ["run", "build"]):
            if subprocess.run([npm, *arguments], cwd=Path(self.root, "web_export")).returncode:
                raise SystemExit(f"error: `npm {arguments[0]}` failed in web_export/; see above.")


def _find_npm() -> str:
    node, npm = shutil.which("node"), shutil.which("npm")
    if node and npm:
        version = subprocess.check_output([node, "--version"], text=True).strip()
        if int(version.removeprefix("v").partition(".")[0]) >= OLDEST_NODE:
            return npm
        problem = f"this machine has {version}"
    else:
        problem = f"`{'npm' if node else 'node'}` is not on the PATH"
    raise SystemExit(
        f"error: building disco-py needs Node.js {OLDEST_NODE} or newer with npm, to compile its "
        f"web pages, and {problem}. Install it from https://nodejs.org and try again."
    )
