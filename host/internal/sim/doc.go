// Package sim is a test: several hosts, each the real ledger with simulated I/O, under seeded load
// and faults.
//
// Everything around the ledgers is a model: the clock, the network, the plugins and the engines.
// A seed decides the topology and all that happens, so a failure can be replayed with
//
//	go test ./host/internal/sim -run TestSimulation -seed N -v
//
// which prints the run as a transcript. These are checked as they happen:
//
//  1. A request has one event, in time.
//  2. A pull that ends ok holds the producer's values, and a plugin writes only to the vectors of
//     the pull that it reads for.
//  3. Nothing is written for a pull after its event.
//  4. A failure is explained by a fault in something that the request depended on, and once the
//     faults are over every pull ends ok.
//
// At the end the ledgers must have forgotten everything. Other tests set up scenes in the same
// model: more is asked of one link than it can carry, or one path is broken for a long time.
package sim
