// Package sidecar tests `kvhaul serve` and its fellow commands from outside, as an engine and an
// operator meet them: through processes, files, sockets and HTTP.
package sidecar
