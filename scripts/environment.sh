# Sourced by the other scripts: `use_environment DIR EXTRAS` makes a virtual environment with this checkout in it,
# and puts it first on PATH. It installs again only when pyproject.toml has changed.
use_environment() {
  local folder=$1 extras=$2
  [ -x "$folder/bin/python" ] || "${PYTHON:-python3}" -m venv "$folder"
  PATH="$(cd "$folder" && pwd)/bin:$PATH"
  if ! cmp -s pyproject.toml "$folder/installed-$extras"; then
    echo "Installing visionbridge[$extras] in $folder" >&2
    python -m pip install --quiet --editable ".[$extras]"
    cp pyproject.toml "$folder/installed-$extras"
  fi
}

TEST_EXTRAS=cpu,export,rtx,timm,align,heic,serve,dev
