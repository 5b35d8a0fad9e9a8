#!/bin/sh
# usage: isolated.sh COMMAND...
# Runs it in a network of its own with loopback alone, since engines would otherwise call out. Its
# processes and /dev/shm are private too, so that killed servers leave nothing on the machine.
set -eu
if [ $$ != 1 ] || [ "${KVHAUL_TEST_NETWORK:-}" != private ]; then
	[ "$(id -u)" = 0 ] || as_root=--map-root-user
	KVHAUL_TEST_NETWORK=private exec unshare ${as_root:-} --net --pid --mount-proc --kill-child "$0" "$@"
fi
mount -t tmpfs tmpfs /dev/shm
# SIOCSIFFLAGS with IFF_UP, so that iproute2 is not needed.
python -c 'import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))'
"$@"
