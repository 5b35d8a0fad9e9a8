package chaos

import (
	"syscall"

	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

func crashPlugin(signal syscall.Signal) func(*injection) error {
	return func(s *injection) error {
		_ = s.target.plugin.Signal(signal) // one that has died already is as good
		rig.Thaw(s.consumer.plugin)
		return s.awaitNewPlugin()
	}
}

func freezePlugin(s *injection) error {
	s.freezeOnlyTarget()
	return s.awaitNewPlugin()
}

func killHost(s *injection) error {
	l := s.target.incarnation.Load()
	l.mayExit.Store(true)
	l.Kill()
	rig.Thaw(s.consumer.plugin)
	s.victim.wait()
	return s.start(s.target)
}

// freezeProducerHost is also what a network that drops everything looks like.
func freezeProducerHost(s *injection) error {
	host := s.target.incarnation.Load()
	rig.Freeze(host.Process)
	s.freezeOnlyTarget()
	<-s.pull().ended
	rig.Thaw(s.target.plugin)
	host.thaw()
	return nil
}

func cancelPull(s *injection) error {
	s.cancel(s.victim, s.pull())
	rig.Thaw(s.consumer.plugin)
	return nil
}

// cancelOffer lets the read go on from blocks that the producer has taken back and poisoned.
// Only the confirm keeps the pull from ending ok.
func cancelOffer(s *injection) error {
	s.cancel(s.victim, s.offer())
	<-s.offer().ended
	rig.Thaw(s.consumer.plugin)
	return nil
}

// cancelFrozen thaws a plugin after the cancelled pull's event. Unless the read has really been
// stopped, or fenced, the rest of it then lands in poison.
func cancelFrozen(s *injection) error {
	s.freezeOnlyTarget()
	s.cancel(s.victim, s.pull())
	<-s.pull().ended
	rig.Thaw(s.target.plugin)
	return nil
}

// expireLease has the effect of cancelOffer, by freezing the consumer so that it cannot renew.
func expireLease(s *injection) error {
	host := s.target.incarnation.Load()
	rig.Freeze(host.Process)
	<-s.offer().ended
	rig.Thaw(s.consumer.plugin)
	host.thaw()
	return nil
}
