package chaos

import (
	"os"
	"time"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// whenIdle injects a fault once all requests have ended, and lets none start but the next one.
func whenIdle(inject func(*injection) error) func(*injection) error {
	return func(s *injection) error {
		rig.Thaw(s.consumer.plugin)
		s.awaitRequests()
		s.quiet.Lock()
		s.undo, s.midRead, s.injectedAt = s.quiet.Unlock, false, time.Now()
		return inject(s)
	}
}

func resetStreams(s *injection) error { return reset(s.producer.plugin, s.consumer.plugin) }

func resetChannel(s *injection) error {
	return reset(s.producer.incarnation.Load().Process, s.consumer.incarnation.Load().Process)
}

func reset(a, b *os.Process) error {
	if err := rig.Reset(a, b); err != nil {
		return cannot{err}
	}
	return nil
}

// slowProducer lets the producer's plugin run only until more bytes have landed, three times in each
// stall time. Its host may replace it for missing pings, but while it lives nothing has stalled.
func slowProducer(s *injection) error {
	plugin, pull := s.target.plugin, s.pull()
	s.freezeOnlyTarget()
	for turn, ended := 0, false; turn < 4 && !ended; turn++ {
		select {
		case <-pull.ended:
			ended = true
		case <-time.After(s.Stall / 3):
			landed := pull.progress()
			rig.Thaw(plugin)
			rig.Catch(plugin, landed, pull.progress, pull.ended)
			if turn == 1 { // time to answer a ping, in which the consumer asks for nothing more
				rig.Freeze(s.consumer.plugin)
				rig.Thaw(plugin)
				time.Sleep(s.Stall / 20)
				rig.Freeze(plugin)
				rig.Thaw(s.consumer.plugin)
			}
		}
	}
	rig.Thaw(plugin)
	<-pull.ended
	s.midRead = s.midRead && pull.endedAt.Sub(s.injectedAt) > s.Stall // a shorter read has shown nothing
	if pull.event.Code == string(host.CodeStalled) && procfs.Runs(plugin.Pid) {
		s.classifier.failed(failure{
			span: span{s.injectedAt, pull.endedAt},
			what: "the pull " + s.victim.id + " on " + pull.name() + " stalled while bytes arrived: " + pull.event.Cause,
		})
	}
	return nil
}
