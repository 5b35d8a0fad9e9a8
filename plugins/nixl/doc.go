// Package nixl is the transport that reads through NVIDIA's NIXL, and so over
// RDMA where there is any.
//
// Three habits of NIXL shape it. A posted transfer cannot be stopped, so a read
// waits for what it posted or answers [sdk.ErrNotStopped]. A source can crash
// when a reader dies with much in flight, so reads go in small windows. And UCX
// falls back to TCP without a word, so each dial reads a byte and looks at what
// carried it.
package nixl
