"""Earlier commits of the project, to run beside this one."""

import subprocess

from support.stack import ROOT


def export(revision, folder):
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def import_path(checkout=ROOT):
    """What to put on PYTHONPATH, to run that checkout's source."""
    return subprocess.check_output([ROOT / "scripts/link", checkout], text=True).strip()
