package conformance

import (
	"io"
	"maps"
	"math/rand/v2"
	"strconv"
	"time"
)

var networkChecks = []Check{
	{Name: "fragments", run: checkFragments,
		Rule: "Dials and reads work when the network delivers bytes a few at a time or late, and when it loses, repeats and reorders datagrams."},
	{Name: "cuts", run: checkCuts,
		Rule: "A connection that is closed or reset after any byte ends its dial or read, and no wrong bytes are reported ok."},
	{Name: "late-write-cut", run: checkLateWriteCut,
		Rule: "Nothing is written after a read has failed because one of its streams broke."},
	{Name: "cancel-anywhere", run: checkCancelAnywhere,
		Rule: "A dial or read can be cancelled after any byte. Nothing lands later, and the connection works."},
	{Name: "refused", run: checkRefused,
		Rule: "A dial that is refused is not ErrUnreachable, and the next one works."},
	{Name: "same-port", run: checkSamePort,
		Rule: "When a new plugin answers at a dead one's port, neither the old address nor an old connection reads from it, and the address is not ErrUnreachable."},
}

func checkFragments(r *rig) {
	first := r.networkPair(2 * mib)
	late := func(w io.Writer, b []byte) error {
		time.Sleep(5 * time.Millisecond)
		_, err := w.Write(b)
		return err
	}
	shapes := []func(io.Writer, []byte) error{inPieces, late}
	if first.source.overDatagrams() {
		shapes = []func(io.Writer, []byte) error{disorderly, disorderly}
	}
	for _, shape := range shapes {
		r.network.change(func() { r.network.shape = shape })
		c := first.reader.dial(first.source)
		c.copy(list(segment{5, 3, 1}))
		c.copy(r.scatter(c.source.all(), span{0, 2 * kib}, 1, 16, 1))
		c.copy(list(segment{0, 0, 200 * kib}))
		var reads []*read
		for i := range 8 {
			reads = append(reads, c.start(r.scatter(c.source.all(), span{0, 64 * kib}.part(i, 8), 1, 2*kib, 1)))
		}
		mustSucceed(reads)
	}
}

// inPieces writes both ends of b a byte or two at a time, since headers are likely there, and the
// rest in a few pieces.
func inPieces(w io.Writer, b []byte) error {
	for at := 0; at < len(b); {
		n := 1 + at%2
		if middle := len(b) - 8 - at; at >= 48 && middle > 0 {
			n = min(middle, 1+rand.IntN(len(b)/2))
		}
		n = min(n, len(b)-at)
		if _, err := w.Write(b[at : at+n]); err != nil {
			return err
		}
		at += n
		time.Sleep(50 * time.Microsecond)
	}
	return nil
}

// replaceReader gives c, which serves as a model for other connections, a new reader after a fence.
func (c *conn) replaceReader() {
	c.reader = c.reader.restart()
	c.reader.relay()
}

func checkCuts(r *rig) {
	c := r.networkPair(mib)
	r.sweep(c, 2, func(p point, pass int) {
		r.during = []string{"with the connection closed ", "with the connection reset "}[pass] + r.during
		if r.cutAt(c, p, []func(link){link.finish, link.reset}[pass]) {
			c.replaceReader()
		}
	})
	c.reader.dial(c.source).mustRead()
}

func checkLateWriteCut(r *rig) {
	c := r.networkPair(16 * mib)
	for _, after := range []int{0, 100 * kib, mib, 5 * mib} {
		fresh := c.reader.dial(c.source)
		readAtOnce(route{fresh, c.reader.all()}) // so that all its streams are open
		t := r.network.arm(down, after, func(l link) {
			r.network.hold(l)
			l.reset()
		})
		d := fresh.fill(c.reader.all())
		r.await(t.sprung, "the bytes of "+d.String())
		if c.reader.settleDown(); !r.answered(watchTime, d) {
			r.network.mend() // it waits for its other streams
		}
		fenced := r.settle(d)
		r.network.mend()
		r.expectUnchanged(c.reader, watchTime/3, "a read had ended with one of its streams cut")
		if fenced {
			return
		}
		fresh.hangUp()
	}
}

func checkCancelAnywhere(r *rig) {
	c := r.networkPair(mib)
	r.sweep(c, 1, func(p point, _ int) {
		r.during = "with a cancel " + r.during
		fresh, d := r.runInto(c, p, r.network.hold)
		var beside []*read // A backend that shares a stream among reads may close it for a lone one, and cannot then.
		if d != nil && p.after%2 == 1 {
			beside = append(beside, fresh.start(list(segment{8 * kib, 600 * kib, 5000})))
		}
		c.reader.settleBriefly() // it has taken the bytes so far
		if d == nil {
			fresh.cancelDial()
			r.network.mend()
			return
		}
		d.cancel()
		if c.reader.settleBriefly(); !r.answered(10*time.Millisecond, d) {
			r.network.mend() // it waits for its bytes
		}
		fenced := r.settle(d)
		r.network.mend()
		if fenced {
			for _, other := range beside {
				other.reclaim()
			}
			c.replaceReader()
			return
		}
		mustSucceed(beside)
		fresh.copy(list(segment{4 * kib, 512 * kib, 100}))
		r.must(c.reader.verify())
		fresh.hangUp()
	})
}

func checkRefused(r *rig) {
	c := r.networkPair(mib)
	c.hangUp()
	relays := r.network.relays
	for _, relay := range relays {
		relay.listener.Close()
	}
	for range 3 {
		refused := c.reader.startDial(c.source, c.source.plugin.Address)
		if !r.within(noticeTime, refused.done, refused.String()) {
			refused.cancelDial()
			break
		}
		r.expectNotUnreachable(refused, "which was refused")
		refused.hangUp()
	}
	for _, relay := range relays {
		r.must(r.network.open(relay))
	}
	c.reader.dial(c.source).mustRead()
}

func checkSamePort(r *rig) {
	old := r.networkPair(mib)
	reader, dead, ports := old.reader, old.source, old.source.bound()
	unused := reader.dial(dead)
	dead.kill()

	// The successor gets the very same address if it has the usual option for that.
	r.network.hosts--
	memory := r.source("the successor", mib)
	options := map[string]string{"port": strconv.Itoa(int(ports[0].Port()))}
	maps.Copy(options, r.Options)
	nodes, err := r.tryStart(options, memory)
	if err != nil {
		r.network.hosts--
		nodes = r.start(memory)
	}
	successor := nodes[0]
	for _, relay := range r.network.relays {
		if relay.to.Addr().String() == dead.bind {
			relay.listener.Close()
		}
	}
	for i, to := range successor.bound() {
		if i < len(ports) && ports[i] != to {
			r.must(r.network.open(&relay{from: successor.advertised(ports[i]), to: to}))
		}
	}
	successor.relay()

	current := reader.dial(successor)
	current.mustRead()
	for range 3 { // the first read may only find its socket dead
		for _, c := range []*conn{old, unused} {
			d := c.fill(span{0, 256 * kib})
			if r.answered(noticeTime, d) && d.ok() {
				r.failf("a read on a connection to a dead plugin was reported ok, once its port had a successor")
			}
			if r.cancel(d) {
				return
			}
		}
	}
	stale := reader.startDial(dead, dead.plugin.Address)
	if r.expectUnreadable(stale, "a dead plugin's address, at whose port is a successor,") == reader {
		r.expectNotUnreachable(stale, "which met another plugin at that port")
		old.hangUp()
		unused.hangUp()
		current.mustRead()
	}
}
