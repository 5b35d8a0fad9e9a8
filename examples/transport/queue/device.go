package main

// This file stands in for a vendor's library, and is what you replace. Like RDMA verbs, it takes work
// requests, carries them out in the background, and puts one completion for each on a queue that all
// peers share. A request cannot be taken back, except by flushing its whole queue pair.

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"net"

	"github.com/kvhaul/kvhaul/sdk/gate"
)

// queueDepth is how many requests of a queue pair may be without a completion.
const queueDepth = 256

type workRequest struct {
	tag              uint64 // comes back in the completion
	src, dst, length int
}

type completion struct {
	tag    uint64
	length int
	err    error
}

type device struct {
	*gate.Server
	memory      []byte
	completions chan completion
}

func openDevice(l net.Listener, key gate.Key, memory []byte) *device {
	d := &device{memory: memory, completions: make(chan completion, queueDepth)}
	d.Server = gate.Serve(l, key, d.serve)
	return d
}

func (d *device) serve(socket net.Conn) {
	in, out, size := bufio.NewReader(socket), bufio.NewWriter(socket), uint64(len(d.memory))
	for in.Buffered() >= 16 || out.Flush() == nil {
		var span [2]uint64
		if binary.Read(in, binary.BigEndian, &span) != nil || span[0] > size || span[1] > size-span[0] {
			return
		}
		if _, err := out.Write(d.memory[span[0]:][:span[1]]); err != nil {
			return
		}
	}
}

type queuePair struct {
	socket       net.Conn
	posted, sent chan workRequest
}

func (d *device) connect(ctx context.Context, hostPort string, key gate.Key) (*queuePair, error) {
	socket, err := key.Dial(ctx, "tcp", hostPort)
	if err != nil {
		return nil, err
	}
	q := &queuePair{socket, make(chan workRequest, queueDepth), make(chan workRequest, queueDepth)}
	go q.send()
	go d.receive(q)
	return q, nil
}

func (q *queuePair) post(w workRequest) { q.posted <- w }

// flush makes what is outstanding fail. It returns at once: bytes may land until the completions come.
func (q *queuePair) flush() { q.socket.Close() }

func (q *queuePair) destroy() {
	q.flush()
	close(q.posted)
}

func (q *queuePair) send() {
	defer close(q.sent)
	out := bufio.NewWriter(q.socket)
	for w := range q.posted {
		q.sent <- w
		err := binary.Write(out, binary.BigEndian, [2]uint64{uint64(w.src), uint64(w.length)})
		if err != nil || len(q.posted) == 0 && out.Flush() != nil {
			q.flush()
		}
	}
}

func (d *device) receive(q *queuePair) {
	var err error
	in := bufio.NewReader(q.socket)
	for w := range q.sent {
		if err == nil {
			_, err = io.ReadFull(in, d.memory[w.dst:][:w.length])
		}
		d.completions <- completion{w.tag, w.length, err}
	}
}
