# Gets Debian packages for the scripts that build and test Forebay's own. Sourced; /etc/apt is left alone.
# Exit status 77 means that something is missing which this user cannot install.

export FOREBAY_CACHE=${FOREBAY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/forebay}

# Whether the packages are installed, or this user can install them.
can_install() {
  is_installed "$@" || { ((EUID == 0)) && command -v apt-get >/dev/null; }
}

is_installed() {
  [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed) -ge $# ]]
}

install_packages() {
  is_installed "$@" && return
  can_install "$@" || { echo "install these Debian packages first: $*" >&2; exit 77; }
  echo "installing with apt-get: $*" >&2
  local apt=(apt-get -qq -o DPkg::Lock::Timeout=600)
  # A third party's source may be broken; the installation fails if it matters.
  "${apt[@]}" update >&2 || true
  DEBIAN_FRONTEND=noninteractive "${apt[@]}" install -y --no-remove --no-install-recommends "$@" >/dev/null || exit
}

# The address of the machine's Debian mirror. Fails if it has none.
debian_mirror() {
  [[ -e /usr/share/keyrings/debian-archive-keyring.gpg ]] && grep -qx ID=debian /etc/os-release &&
    grep -m 1 -oP '^(?!.*security)(URIs:|deb )(.* )?\K[a-z+]+://\S+' \
      < <(cat /etc/apt/sources.list.d/debian.sources /etc/apt/sources.list 2>/dev/null)
}

# Usage: debian_13 deb|deb-src ARGUMENT...
# Runs apt-get on Debian 13's binary or source packages, with its lists in the current folder.
debian_13() {
  mkdir -p apt/{lists,archives}/partial apt/parts
  echo "$1 [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(debian_mirror) trixie main" >apt/sources.list
  apt-get -qq -o Dir::Etc::sourcelist="$PWD/apt/sources.list" -o Dir::Etc::sourceparts="$PWD/apt/parts" \
    -o Dir::State::lists="$PWD/apt/lists" -o Dir::Cache="$PWD/apt" -o APT::Sandbox::User="$(id -un)" \
    -o Acquire::Languages=none "${@:2}"
}

# Puts qemu-aarch64 on the path. Debian 13's is static, so it is unpacked into the cache: installing an
# older one could clash with the QEMU that a machine has.
use_qemu() {
  command -v qemu-aarch64 >/dev/null && return
  debian_mirror >/dev/null || { install_packages qemu-user; return; }
  local folder=$FOREBAY_CACHE/qemu-user
  if [[ ! -x $folder/qemu-aarch64 ]]; then
    echo "unpacking Debian 13's qemu-aarch64 into $folder" >&2
    mkdir -p "$folder"
    (
      build=$(mktemp -d "$folder/XXXXXX")
      trap 'rm -rf "$build"' EXIT
      cd "$build"
      debian_13 deb update --error-on=any
      debian_13 deb download qemu-user
      dpkg-deb --fsys-tarfile qemu-user_*.deb | tar x ./usr/bin/qemu-aarch64
      mv usr/bin/qemu-aarch64 ..
    )
  fi
  export PATH=$PATH:$folder
}
