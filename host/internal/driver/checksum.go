package driver

import (
	"context"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger"
)

// checksumCores is how many checksums run at once, and how many cores each may use.
func checksumCores() int { return min(runtime.GOMAXPROCS(0), 4) }

func overCores(jobs int, job func(int)) {
	var running errgroup.Group
	running.SetLimit(checksumCores())
	for n := range jobs {
		running.Go(func() error { job(n); return nil })
	}
	_ = running.Wait()
}

func (d *Driver) Checksum(job uint64, of []layout.Selection) {
	ctx, cancel := context.WithCancel(d.ctx)
	d.checksums[job] = cancel
	d.running.Go(func() {
		select {
		case d.checksumTurns <- struct{}{}:
		case <-ctx.Done():
			return
		}
		crc, err := layout.Checksum(ctx, d.arena.Data, of, overCores)
		<-d.checksumTurns
		if err == nil {
			d.Step(func(l *ledger.Ledger) {
				d.DropChecksum(job)
				l.Checksums.Done(job, crc)
			})
		}
	})
}

func (d *Driver) DropChecksum(job uint64) {
	if cancel := d.checksums[job]; cancel != nil {
		delete(d.checksums, job)
		cancel()
	}
}
