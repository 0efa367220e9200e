#!/bin/sh
# torch.sh PYTHON: installs the locked release of torch for the CPU alone, unless this machine has
# an NVIDIA driver. On Linux, PyPI has only the CUDA build, which brings about 5 GB of libraries.
# TORCH_BUILD=cpu or cuda overrides the choice, and TORCH_INDEX names a mirror of PyTorch's index.
set -eu
index=${TORCH_INDEX:-https://download.pytorch.org/whl/cpu}
command -v nvidia-smi >/dev/null && build=cuda || build=cpu
case ${TORCH_BUILD:-$build} in
  cuda) exit 0 ;;
  cpu) [ "$(uname)" = Linux ] || exit 0 ;;
  *) echo "TORCH_BUILD must be cpu or cuda." >&2; exit 1 ;;
esac
wanted="$(grep ^torch== "$(dirname "$0")/../requirements.lock")+cpu"
install="$1 -m pip install --quiet --no-compile --no-deps $wanted"
# pip's own settings may already offer that build.
$install 2>/dev/null || $install --index-url "$index" --retries 2 ||
  echo "Taking PyPI's torch, since $index did not give the small build for CPUs." >&2
