package driver

import (
	"context"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger"
)

func (d *Driver) Checksum(job uint64, t layout.Table, span layout.Span, heads layout.Heads) {
	ctx, cancel := context.WithCancel(d.ctx)
	d.checksums[job] = cancel
	d.running.Go(func() {
		select {
		case d.checksumSlots <- struct{}{}:
		case <-ctx.Done():
			return
		}
		crc, err := d.cfg.Ledger.Cache.Checksum(ctx, d.cfg.Arena.Data, t, span, heads)
		<-d.checksumSlots
		if err == nil {
			d.Step(func(l *ledger.Ledger) {
				d.DropChecksum(job)
				l.ChecksumDone(job, crc)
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
