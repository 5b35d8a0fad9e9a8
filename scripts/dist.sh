#!/usr/bin/env bash
# Builds the release archives, the Python wheels and their checksums into dist/. Run by `make dist`.
# With the argument `wheel`, it builds only this machine's wheel, and leaves the rest of dist/ alone.
set -euo pipefail
cd "$(dirname "$0")/.."
go=${GO:-go}
python=${PYTHON:-python3}
export CGO_ENABLED=0 GOOS=linux

only=${1:-}
arches="amd64 arm64"
[ -z "$only" ] || arches=$("$go" env GOHOSTARCH)
declare -A platforms=([amd64]=x86_64 [arm64]=aarch64)

version=$(sed -n 's/^version = "\(.*\)"$/\1/p' python/pyproject.toml)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
[ -n "$only" ] || rm -rf dist
mkdir -p dist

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

# A platform's wheel is the plain one with that archive's programs, and with a `kvhaul` command.
platform_wheel() {
  local from=$work/kvhaul_${version}_linux_$1 to=$work/$1/kvhaul-$version
  "$work/tools/bin/wheel" unpack --dest "$work/$1" "$work"/*-any.whl >/dev/null
  cp -r "$from/bin" "$to/kvhaul/"
  cp "$from/THIRD_PARTY_LICENSES" "$to"/*.dist-info/licenses/
  printf '\n[console_scripts]\nkvhaul = kvhaul._programs:main\n' >>"$to/kvhaul-$version.dist-info/entry_points.txt"
  sed -i "s/^Tag: .*/Tag: py3-none-manylinux_2_17_${platforms[$1]}/; s/^Root-Is-Purelib: .*/Root-Is-Purelib: false/" "$to"/*.dist-info/WHEEL
  "$work/tools/bin/wheel" pack --dest-dir dist "$to" >/dev/null
}

for arch in $arches; do
  name=kvhaul_${version}_linux_$arch
  mkdir -p "$work/$name/examples"
  GOARCH=$arch "$go" build -trimpath -o "$work/$name/bin/" ./cmd/...
  GOARCH=$arch licences >"$work/$name/THIRD_PARTY_LICENSES"
  [ -z "$only" ] || continue
  cp -r LICENSE README.md docs "$work/$name/"
  cp -r examples/{configs,curl,kubernetes,monitoring,systemd} "$work/$name/examples/"
  tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner --mode=u+rw,go=rX -czf "dist/$name.tar.gz" "$name"
done

if "$python" -m venv "$work/tools" 2>/dev/null; then
  "$work/tools/bin/pip" install --quiet --disable-pip-version-check setuptools==80.9.0 wheel==0.45.1
  # The wheel is built from a copy, because setuptools leaves its work in the source folder.
  mkdir "$work/python"
  cp -r python/kvhaul python/pyproject.toml LICENSE "$work/python/"
  "$work/tools/bin/pip" wheel --quiet --disable-pip-version-check --no-build-isolation --wheel-dir "$work" "$work/python"
  for arch in $arches; do platform_wheel "$arch"; done
  [ -n "$only" ] || cp "$work"/*-any.whl dist/
elif [ -n "$only" ]; then
  echo "the wheel needs $python with its venv module" >&2
  exit 1
else
  echo "SKIP the Python wheels: they need $python with its venv module"
fi

if [ -n "$only" ]; then
  ls dist/kvhaul-"$version"-*"${platforms[$arches]}".whl
  exit
fi
cd dist
sha256sum kvhaul* | tee SHA256SUMS
