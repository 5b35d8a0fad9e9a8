# Run in the guest: two Soft-RoCE devices, rxe0 and rxe1, at the ends of a veth
# pair. With a single device a read would finish inside the call that posts it,
# and could never be caught in flight.
ip link set lo up
ip link add veth0 type veth peer name veth1

# Both addresses are local, and packets must still cross the pair.
for conf in all veth0 veth1; do
	echo 1 >/proc/sys/net/ipv4/conf/$conf/accept_local
	echo 1 >/proc/sys/net/ipv4/conf/$conf/arp_ignore
done

for i in 0 1; do
	echo 1 >/proc/sys/net/ipv6/conf/veth$i/disable_ipv6
	ip address add 10.0.0.$((i + 1))/24 dev veth$i
	ip link set veth$i mtu 4200 up
done
for i in 0 1; do
	rdma link add rxe$i type rxe netdev veth$i
done
