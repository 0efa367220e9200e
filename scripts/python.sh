#!/bin/sh
# Names the Python to build .venv on: the system's, if it is complete and the same release as the
# one on PATH. A distribution's build is optimised, and pyenv's usually is not.
release='import sys; print(sys.version_info[:2])'
complete='import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
if system=$(/usr/bin/python3 -c "$complete; $release" 2>/dev/null) &&
  [ "$system" = "$(python3 -c "$release")" ]; then
  echo /usr/bin/python3
else
  echo python3
fi
