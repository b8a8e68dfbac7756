"""Earlier commits of the project, to run beside this one."""

import subprocess

from support.stack import ROOT


def export(revision, folder):
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder
