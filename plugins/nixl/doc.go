// Package nixl is the transport that reads through NVIDIA's NIXL, and so over
// RDMA where there is any.
//
// Three properties of NIXL shape it. A posted transfer cannot be stopped, so a read
// waits for what it posted or answers [sdk.ErrNotStopped]. A source can crash
// when a reader dies with much in flight, so reads go in small windows. And UCX
// falls back to TCP silently, so each dial reads a byte and checks which
// transport carried it.
package nixl
