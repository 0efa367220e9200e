#!/bin/sh
# Names the Python to build .venv on. That is the one on PATH, or an older one if it is too new. The
# system's takes its place if it is complete and the same release, since a distribution's build is
# optimised, and pyenv's usually is not.
release='import sys; print(sys.version_info[:2])'
complete='import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
for python in python3 python3.13 python3.12 python3.11 python3; do
  "$python" "$(dirname "$0")/supported.py" 2>/dev/null && break
done
if system=$(/usr/bin/python3 -c "$complete; $release" 2>/dev/null) &&
  [ "$system" = "$("$python" -c "$release")" ]; then
  echo /usr/bin/python3
else
  echo "$python"
fi
