"""A headless Chromium that can reach only loopback."""

import os
import shutil
import subprocess

import pytest

_CHROMIUM = shutil.which("chromium")
_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--window-size=1600,900", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]
needs_browser = pytest.mark.skipif(not _CHROMIUM, reason="needs chromium on PATH")


def document(url, folder, *flags):
    """The page as the browser holds it, once its scripts have run."""
    command = [_CHROMIUM, *_FLAGS, f"--user-data-dir={folder / 'profile'}", *flags, "--dump-dom", url]
    return subprocess.run(command, capture_output=True, text=True, timeout=300).stdout
