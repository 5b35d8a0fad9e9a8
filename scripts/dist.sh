#!/usr/bin/env bash
# Builds the release archives, the Python wheel and their checksums into dist/. Run by `make dist`.
set -euo pipefail
cd "$(dirname "$0")/.."
go=${GO:-go}
python=${PYTHON:-python3}
export CGO_ENABLED=0 GOOS=linux

version=$(bin/kvhaul version | cut -d' ' -f2)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
rm -rf dist
mkdir dist

# The programs link these modules, whose licences ask to be passed on.
licences() {
  { "$go" list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Version}} {{.Dir}}{{end}}{{end}}' ./cmd/... | sort -u
    echo "Go $("$go" env GOVERSION) $("$go" env GOROOT)"
  } | while read -r name release dir; do
    for file in "$dir"/LICENSE* "$dir"/NOTICE*; do
      if [ -f "$file" ]; then
        printf '==== %s %s: %s\n\n%s\n\n' "$name" "$release" "${file##*/}" "$(cat "$file")"
      fi
    done
  done
}

for arch in amd64 arm64; do
  name=kvhaul_${version}_linux_$arch
  mkdir -p "$work/$name/examples"
  GOARCH=$arch "$go" build -trimpath -o "$work/$name/bin/" ./cmd/...
  GOARCH=$arch licences >"$work/$name/THIRD_PARTY_LICENSES"
  cp -r LICENSE README.md docs "$work/$name/"
  cp -r examples/{configs,curl,kubernetes,systemd} "$work/$name/examples/"
  tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner --mode=u+rw,go=rX -czf "dist/$name.tar.gz" "$name"
done

# The wheel is built from a copy, because setuptools leaves its work in the source folder.
if "$python" -c 'import setuptools, pip, sys; sys.exit(int(setuptools.__version__.split(".")[0]) < 77)' 2>/dev/null; then
  mkdir "$work/python"
  cp -r python/kvhaul python/pyproject.toml LICENSE "$work/python/"
  "$python" -m pip wheel --quiet --no-deps --no-index --no-build-isolation --wheel-dir dist "$work/python"
else
  echo "SKIP the Python wheel: it needs $python with pip and setuptools 77 or later"
fi

cd dist
sha256sum kvhaul* | tee SHA256SUMS
