"""What a test must not leave behind."""

import ctypes
import os
import sys
import threading


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("llmretry")]


def descriptors():
    if sys.platform == "win32":
        # Nothing lists a process's handles. They are small multiples of 4, so each is tried.
        file_type = ctypes.windll.kernel32.GetFileType
        return sum(bool(file_type(handle)) for handle in range(4, 1 << 13, 4))
    return len(os.listdir("/dev/fd"))
