package core

import "github.com/kvhaul/kvhaul/host/internal/layout"

// Checksums tracks the checksums that are being computed.
type Checksums struct {
	clock *Clock
	io    IO
	jobs  map[uint64]func(crc uint32)
}

// Start starts a job, and calls then with its result unless it is dropped first.
func (c *Checksums) Start(of []layout.Selection, then func(crc uint32)) (job uint64) {
	job = c.clock.NewID()
	c.jobs[job] = then
	c.io.Checksum(job, of)
	return job
}

// Drop cancels a job if it is still running, so that other jobs do not queue behind it.
func (c *Checksums) Drop(job uint64) {
	if _, ok := c.jobs[job]; ok {
		delete(c.jobs, job)
		c.io.DropChecksum(job)
	}
}

// Done handles the result of IO.Checksum.
func (c *Checksums) Done(job uint64, crc uint32) {
	then, ok := c.jobs[job]
	if !ok {
		c.io.LateCompletion()
		return
	}
	delete(c.jobs, job)
	then(crc)
}
