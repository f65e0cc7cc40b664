# Shell functions that set a machine up. Source this file.
# shellcheck shell=bash

# Installs those of the given Debian packages that are missing.
install_packages() {
  local missing=() package sudo=()
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q ' installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  echo "Installing ${missing[*]}" >&2
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Names the OpenCL package of each GPU on the PCI bus.
name_gpu_drivers() {
  local device package
  for device in /sys/bus/pci/devices/*; do
    grep -qs '^0x03' "$device/class" || continue
    case $(cat "$device/vendor") in
      0x10de) package='an NVIDIA GPU: install nvidia-opencl-icd (on Ubuntu, libnvidia-compute-VERSION)' ;;
      0x1002) package='an AMD GPU: install rocm-opencl-icd or mesa-opencl-icd' ;;
      0x8086) package='an Intel GPU: install intel-opencl-icd' ;;
      *) continue ;;
    esac
    echo "This machine has $package to train on it." >&2
  done
}

# Makes sure that the trainer binary $1 finds a device.
ensure_opencl() {
  local devices sudo=()
  devices=$("$1" devices --json 2>/dev/null) || devices=
  [[ $devices == *' GPU"'* ]] || name_gpu_drivers
  [ -z "$devices" ] || return 0
  echo "There is no OpenCL device, so PoCL, a runtime for the CPU, will be installed." >&2
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  if command -v apt-get >/dev/null; then
    install_packages pocl-opencl-icd ocl-icd-libopencl1
  elif command -v dnf >/dev/null; then
    "${sudo[@]}" dnf install -y pocl ocl-icd
  elif command -v pacman >/dev/null; then
    "${sudo[@]}" pacman -S --needed --noconfirm pocl ocl-icd
  fi
  "$1" devices >/dev/null
}
