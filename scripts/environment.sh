# Sourced by the other scripts: `use_environment DIR EXTRAS` makes a virtual environment with this checkout in it,
# and puts it first on PATH. It installs again only when pyproject.toml has changed.
use_environment() {
  local folder=$1 extras=$2 python
  python=$(command -v "python$(cat .python-version)" || echo python3)
  [ -x "$folder/bin/python" ] || "${PYTHON:-$python}" -m venv "$folder"
  PATH="$(cd "$folder" && pwd)/bin:$PATH"
  if ! cmp -s pyproject.toml "$folder/installed-$extras"; then
    echo "Installing visionbridge[$extras] in $folder" >&2
    python -m pip install --quiet --editable ".[$extras]"
    cp pyproject.toml "$folder/installed-$extras"
  fi
}

TEST_EXTRAS=cpu,openvino,export,rtx,timm,align,heic,video,pdf,serve,dev

# Puts qemu-x86_64, with which the tests emulate an older processor, into DIR/bin. It changes nothing outside DIR.
use_emulator() {
  if command -v qemu-x86_64 >/dev/null || ! command -v apt-get >/dev/null || [ "$(uname -m)" != x86_64 ]; then return; fi
  echo "Installing qemu-x86_64 in $1" >&2
  local bin work
  bin=$(cd "$1/bin" && pwd) work=$(mktemp -d)
  (
    cd "$work" && mkdir -p lists/partial
    apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o APT::Sandbox::User="$(id -un)")
    "${apt[@]}" update || true  # another repository's failure must not stop it
    # The static program is in one or the other, by the release.
    "${apt[@]}" download qemu-user qemu-user-static
    for package in ./*.deb; do dpkg-deb -x "$package" files; done
    cp -L files/usr/bin/qemu-x86_64-static "$bin/qemu-x86_64"
  )
  rm -rf "$work"
}
