import os
import socket
import sys
import time

import psutil

from node.system.processes import start_process, stop_processes

LINGERS = """
import ctypes, socket, threading, time
listener = socket.create_server(("127.0.0.1", 0))
threading.Thread(target=time.sleep, args=(60,)).start()
print(listener.getsockname()[1], flush=True)
ctypes.CDLL(None).pthread_exit(None)
"""


def test_a_process_is_not_stopped_until_its_last_thread_has_freed_its_port(tmp_path):
    started = start_process([sys.executable, "-c", LINGERS], tmp_path / "log", os.environ)
    deadline = time.monotonic() + 30
    while psutil.Process(started.pid).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    stop_processes([started])
    socket.create_server(("127.0.0.1", int((tmp_path / "log").read_text()))).close()
