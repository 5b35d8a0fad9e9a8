#!/bin/sh
# Usage: boot.sh WORKDIR COMMAND...
#
# Runs COMMAND in an emulated machine that has two Soft-RoCE devices, and exits
# with 0 if it did. The guest has no network card and sees this machine's files
# read-only. It needs neither root nor KVM.
#
# The guest's kernel is the newest under RDMA_KERNEL, a folder with boot/ and
# lib/modules/. By default that is Debian's package, unpacked in WORKDIR.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
work=$(cd "$1" && pwd)
shift
PATH=$PATH:/usr/sbin:/sbin

fail() {
	echo "test-rdma: $*" >&2
	exit 1
}

[ "$(uname -m)" = x86_64 ] || fail "only an x86-64 guest is set up"
for tool in qemu-system-x86_64 busybox cpio modprobe ip tc rdma; do
	command -v $tool >/dev/null ||
		fail "$tool is missing. On Debian: apt-get install qemu-system-x86 busybox-static cpio kmod iproute2"
done
if ldd "$(command -v busybox)" >/dev/null 2>&1; then
	fail "busybox must be linked statically. On Debian: apt-get install busybox-static"
fi

kernel=${RDMA_KERNEL:-$work/kernel}
if [ -z "${RDMA_KERNEL:-}" ] && [ ! -d "$kernel" ]; then
	package=$(apt-cache depends linux-image-amd64 2>/dev/null | awk '/Depends: linux-image/ { print $2; exit }')
	[ -n "$package" ] || fail "apt knows no linux-image-amd64. Run apt-get update, or set RDMA_KERNEL"
	(cd "$work" && apt-get download -q "$package" && dpkg-deb -x "$package"_*.deb unpacking && rm "$package"_*.deb)
	[ -e "$work/unpacking/lib" ] || ln -s usr/lib "$work/unpacking/lib"
	depmod -b "$work/unpacking" "${package#linux-image-}"
	mv "$work/unpacking" "$kernel"
fi
image=$(printf '%s\n' "$kernel"/boot/vmlinuz-* | sort -V | tail -n 1)
[ -r "$image" ] || fail "cannot read a kernel at $image"

root=$work/initramfs
rm -rf "$root"
mkdir -p "$root/modules" "$root/host"
cp "$(command -v busybox)" "$here/init" "$here/network.sh" "$root"
modprobe -d "$kernel" -S "${image##*/vmlinuz-}" -a --show-depends \
	virtio_pci 9pnet_virtio 9p crc32_generic ib_uverbs rdma_rxe veth sch_tbf |
	awk '$1 == "insmod" && !seen[$2]++ { print $2 }' >"$work/modules"
while read -r module; do
	cp "$module" "$root/modules"
	basename "$module"
done <"$work/modules" >"$root/modules/order"

quote() { printf "'%s' " "$(printf %s "$1" | sed "s/'/'\\\\''/g")"; }
{
	# These are how an install of NIXL in an unusual place is found.
	for name in HOME LD_LIBRARY_PATH NIXL_PREFIX NIXL_PLUGIN_DIR VIRTUAL_ENV CONDA_PREFIX; do
		if value=$(printenv $name); then echo "export $name=$(quote "$value")"; fi
	done
	for word; do quote "$word"; done
} >"$root/command"
(cd "$root" && find . | cpio --quiet -o -H newc) >"$work/initramfs.cpio"

timeout 900 qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 2048 \
	-nodefaults -nic none -display none -serial stdio -no-reboot \
	-kernel "$image" -initrd "$work/initramfs.cpio" -append 'console=ttyS0 loglevel=1 panic=-1 mitigations=off' \
	-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap </dev/null |
	tee "$work/console.log"
grep -q '^guest: exit status 0' "$work/console.log" || fail "failed; the guest's console is in $work/console.log"
