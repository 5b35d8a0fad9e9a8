// Package e2e tests kvhaul's promises with real hosts, plugin processes and signals.
//
// A host runs inside the test process, where the race detector and the goroutine check see it,
// unless the test must freeze or kill it: then it is a sidecar. Whatever a test itself asserts,
// its hosts check that every request has one event, that a pull which ends ok has the right bytes,
// and that nothing else in an arena is ever written. A sidecar ends by being killed, so the
// requests that are live in it then have no event, and their blocks go unchecked.
package e2e
