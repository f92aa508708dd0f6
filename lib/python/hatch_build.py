# SPDX-License-Identifier: MIT
"""The hook by which Hatchling compiles the library, the extension module and the tool."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Each header that the build needs, with the Debian package that has it.
HEADERS = {
    "stdio.h": "libc6-dev",
    "Python.h": "python3-dev",
    "expat.h": "libexpat1-dev",
    "jansson.h": "libjansson-dev",
    "liburing.h": "liburing-dev",
    "numaif.h": "libnuma-dev",
    "sodium.h": "libsodium-dev",
    "sqlite3.h": "libsqlite3-dev",
    "ucp/api/ucp.h": "libucx-dev",
    "xxhash.h": "libxxhash-dev",
}


def find_missing() -> dict[str, str]:
    """Returns the programs and headers that this host lacks, each with its Debian package."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    programs = {"make": "make", compiler[0]: "gcc"}
    missing = {name: package for name, package in programs.items() if not shutil.which(name)}
    if compiler[0] in missing:
        return missing

    flags = shlex.split(os.environ.get("CPPFLAGS", "")) + shlex.split(os.environ.get("CFLAGS", ""))
    command = [*compiler, *flags, "-isystem", sysconfig.get_path("include"), "-E", "-xc", "-"]
    for header, package in HEADERS.items():
        source = f"#include <{header}>\n".encode()
        if subprocess.run(command, input=source, capture_output=True).returncode:
            missing[header] = package
    return missing


def compile_files(source: str, build: str) -> Path:
    """Runs make with all of its outputs under `build`, and returns the folder of the results."""
    if missing := find_missing():
        sys.exit(
            f"berth cannot be built without {', '.join(missing)}. On Debian or Ubuntu, run:\n\n"
            f"    sudo apt-get install {' '.join(missing.values())}\n\n"
            "Elsewhere, install the equivalent packages, which docs/operations/install.md lists."
        )

    # pip may have been started by another make, whose options are not meant for this one.
    inherited = ("MAKEFLAGS", "MFLAGS", "MAKELEVEL")
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    environment.setdefault("CFLAGS", "-O2")
    jobs = len(os.sched_getaffinity(0))
    command = ["make", f"-j{jobs}", "wheel-files", f"O={build}", f"PYTHON={sys.executable}"]
    if subprocess.run(command, cwd=source, env=environment).returncode:
        sys.exit("berth did not compile. The compiler's messages are above.")
    return Path(build, "wheel-files")


class CompileHook(BuildHookInterface[Any]):
    """Adds the compiled files to a wheel."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            sys.exit("berth has no editable install. Use make python instead.")

        # "make wheel" has compiled the files already, and names their folder.
        if prebuilt := os.environ.get("BERTH_WHEEL_FILES"):
            files = Path(prebuilt).resolve()
        else:
            self.scratch = tempfile.TemporaryDirectory(prefix="berth-build-")
            files = compile_files(self.root, self.scratch.name)

        platform = sysconfig.get_platform().replace("-", "_")
        build_data["tag"] = f"cp311-abi3-{platform}"
        build_data["pure_python"] = False
        build_data["force_include"][str(files / "berth")] = "berth"
        build_data["shared_scripts"][str(files / "bin" / "berth")] = "berth"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if hasattr(self, "scratch"):
            self.scratch.cleanup()
