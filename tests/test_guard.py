import subprocess
import sys
from pathlib import Path

from ngu.guard import Guarded, temporary_folder
from tests.processes import eventually

OWNER = """
import os
from ngu.guard import temporary_folder
with temporary_folder() as folder:
    (folder / "file").touch()
    print(folder, flush=True)
    os.kill(os.getpid(), 9)
"""


def test_a_temporary_folder_goes_even_if_its_owner_is_killed():
    with temporary_folder() as folder:
        assert folder.is_dir()
    assert not folder.exists()
    name = subprocess.run([sys.executable, "-c", OWNER], stdout=subprocess.PIPE, text=True).stdout
    eventually(lambda: not Path(name.strip()).exists())


def test_closing_says_how_the_command_ended_and_may_be_repeated():
    for script, ending in [("exit 255", "exit code 255"), ("kill $$", "signal 15, Terminated")]:
        process = Guarded(["sh", "-c", script])
        eventually(lambda process=process: not process.alive)
        assert process.close() == process.close() == ending
