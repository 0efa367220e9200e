#!/bin/sh
# require.sh PACKAGE...: makes sure that these system packages, by their Debian names, are there.
# As root on Debian or Ubuntu it installs those that are missing. Otherwise it gives the command.
set -eu
python=${PYTHON:-python3}

has() {
  case $1 in
    python3-venv) "$python" -c 'import ensurepip, venv' ;;
    python3-dev) "$python" -c 'import os, sysconfig as s; os.stat(s.get_path("include") + "/Python.h")' ;;
    gcc) command -v cc ;;
    libgmp-dev) echo '#include <gmp.h>' | cc ${CFLAGS:-} -E - ;;
    postgresql) ls /usr/lib/postgresql/*/bin/initdb || command -v initdb ;;
    dataset-fashion-mnist) test -d /usr/share/datasets/fashion-mnist ;;
    bible-kjv) command -v bible ;;
    qemu-user) command -v qemu-x86_64 ;;
    iproute2) command -v ip && command -v tc ;;
    nftables) command -v nft ;;
    gcc-aarch64-linux-gnu) command -v aarch64-linux-gnu-gcc ;;
    libc6-dev-arm64-cross) test -f /usr/aarch64-linux-gnu/include/math.h ;;
    wasi-libc) test -d /usr/include/wasm32-wasi ;;
    libclang-rt-14-dev-wasm32) ls /usr/lib/llvm-14/lib/clang/*/lib/wasi/*builtins-wasm32.a ;;
    *) command -v "$1" ;;
  esac >/dev/null 2>&1
}

"$python" "$(dirname "$0")/supported.py"

missing=
for package in "$@"; do
  has "$package" || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  echo "Installing$missing" >&2
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive exec apt-get install -qq --no-install-recommends $missing
fi
echo "Set-up needs these system packages:$missing" >&2
echo "On Debian or Ubuntu: sudo apt-get install$missing" >&2
exit 1
