// Package demo is kvhaul in a few seconds: two hosts, a real model's cache, a plugin that is killed
// in mid-transfer and another that is switched. Every figure that it prints is measured, and every claim checked.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/tools/models"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

const (
	preset = "llama-3.1-8b"
	// cacheTokens is what each host has room for, and the size of the request whose plugin is killed.
	cacheTokens = 4096
	// killTries is how often a transfer may finish before the kill can land.
	killTries = 20
)

type demo struct {
	*printer
	program, dir, transport string
	model                   models.Model
	prefill, decode         *engine
	requests                int // that have been shown
}

// Run plays the demo on w. The hosts are run from program, which is kvhaul itself.
func Run(ctx context.Context, program, transport string, w io.Writer) (err error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	d := &demo{printer: newPrinter(w), program: program, transport: transport}
	if d.model, err = models.Lookup(preset); err != nil {
		return err
	}
	if d.dir, err = rig.NewDir("kvhaul-demo-"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.prefill.close(), d.decode.close(), os.RemoveAll(d.dir)) }()

	for _, step := range []func(context.Context) error{d.start, d.move, d.kill, d.carryOn, d.switchTransport, d.stop} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (d *demo) start(ctx context.Context) (err error) {
	d.heading("Start two hosts. Each runs its transport as a plugin, in a process of its own.")
	if d.prefill, err = d.startEngine(ctx, "prefill", 16); err != nil {
		return err
	}
	d.decode, err = d.startEngine(ctx, "decode", 64)
	return err
}

func (d *demo) startEngine(ctx context.Context, name string, blockSize int) (*engine, error) {
	m := d.model
	e, err := newEngine(ctx, d.program, d.dir, host.Config{
		Name: name, Listen: "127.0.0.1:0", Transports: []host.Transport{{Name: d.transport}},
		Cache: host.Cache{
			Model: m.ID, DType: m.DType, Layers: m.Layers, KVHeads: m.KVHeads, HeadSize: m.HeadSize,
			Blocks: cacheTokens / blockSize, BlockSize: blockSize,
		},
	})
	if err == nil {
		d.line("%-7s  pid %d   %s plugin pid %d   %s of cache in blocks of %d tokens",
			name, e.Process.Pid, d.transport, e.plugin.Pid, arena.Size(e.layout.Size()), blockSize)
	}
	return e, err
}

func (d *demo) move(ctx context.Context) error {
	m := d.model
	d.heading("Move the KV cache of %s from prefill to decode.", m.ID)
	d.line("%d layers, %d KV heads of %d, %s: %s a token. Blocks are shuffled on both sides.\n",
		m.Layers, m.KVHeads, m.HeadSize, m.DType, arena.Size(d.decode.layout.Size()/cacheTokens))
	return d.show(ctx, 256, 1000, cacheTokens)
}

// show moves requests of the given sizes, all of which must end ok.
func (d *demo) show(ctx context.Context, sizes ...int) error {
	for _, tokens := range sizes {
		t, err := d.begin(ctx, tokens)
		if err != nil {
			return err
		}
		if err := t.finish(ctx); err != nil {
			return err
		}
		if !t.pull.OK() {
			return fmt.Errorf("%s failed as %s: %s", t.id, t.pull.Code, t.pull.Cause)
		}
		d.requests++
		took := t.endedAt.Sub(t.began)
		d.line("%s   %s over %s in %s, %.1f GB/s, every byte verified", t, d.green("ok"), t.pull.Transport, milliseconds(took), float64(t.bytes)/took.Seconds()/1e9)
	}
	return nil
}

func (d *demo) kill(ctx context.Context) error {
	d.heading("Kill decode's plugin in the middle of a transfer.")
	t, landed, err := d.catchMidRead(ctx)
	if err != nil {
		return err
	}
	victim, killed := d.decode.plugin, time.Now()
	if err := errors.Join(victim.Kill(), t.finish(ctx)); err != nil {
		return err
	}
	if t.pull.Code != string(host.CodePluginCrashed) {
		return fmt.Errorf("%s should have failed as %s, but its event is %+v", t.id, host.CodePluginCrashed, t.pull)
	}
	if d.decode.plugin, err = d.decode.Plugin(ctx, victim.Pid); err != nil {
		return err
	}
	restart := time.Since(killed)

	d.requests++
	d.line("%s   %s %d%%   kill -9 %d\n", t, bar(landed), max(int(100*landed), 1), victim.Pid)
	d.line("%8s later  %s %s as %s: %s", milliseconds(t.endedAt.Sub(killed)), t.id, d.red("failed"), t.pull.Code, t.pull.Cause)
	d.line("%14s  decode has its %d blocks back, and so has prefill (%s)", "", len(t.pull.InvalidBlocks), t.offer.Code)
	d.line("%8s later  a new %s plugin is ready, pid %d", milliseconds(restart), d.transport, d.decode.plugin.Pid)
	return nil
}

// catchMidRead returns a transfer whose plugin is frozen with part of it landed, so that what follows cannot
// come too late however fast or busy the machine is.
func (d *demo) catchMidRead(ctx context.Context) (t *transfer, landed float64, err error) {
	for try := range killTries {
		if t, err = d.begin(ctx, cacheTokens); err != nil {
			return nil, 0, err
		}
		if landed = rig.Catch(d.decode.plugin, 0.4/float64(1+try), t.progress, t.ended); landed < 1 {
			return t, landed, nil
		}
		rig.Thaw(d.decode.plugin)
		if err := t.finish(ctx); err != nil {
			return nil, 0, err
		}
	}
	return nil, 0, fmt.Errorf("%d transfers in a row ended before their plugin could be caught, the last with %+v", killTries, t.pull)
}

func (d *demo) carryOn(ctx context.Context) error {
	d.heading("Carry on. Neither host was restarted, and nobody had to step in.")
	return d.show(ctx, cacheTokens, 1000)
}

func (d *demo) switchTransport(ctx context.Context) error {
	other := "tcp"
	if d.transport == other {
		other = "shm"
	}
	d.heading("Switch from %s to %s in the middle of a transfer, by reloading the configs.", d.transport, other)
	if err := d.prefill.use(ctx, d.transport, other); err != nil {
		return err
	}
	t, landed, err := d.catchMidRead(ctx)
	if err != nil {
		return err
	}
	began := time.Now()
	err = d.decode.use(ctx, other)
	took := time.Since(began)
	rig.Thaw(d.decode.plugin)
	if err := errors.Join(err, t.finish(ctx)); err != nil {
		return err
	}
	if !t.pull.OK() {
		return fmt.Errorf("%s failed as %s: %s", t.id, t.pull.Code, t.pull.Cause)
	}
	d.requests++
	d.line("%s   %s %d%%   kvhaul reload\n", t, bar(landed), max(int(100*landed), 1))
	d.line("%8s later  new pulls use %s", milliseconds(took), other)
	d.line("%8s later  %s ended %s over %s, every byte verified\n", milliseconds(t.endedAt.Sub(began)), t.id, d.green("ok"), t.pull.Transport)
	return d.show(ctx, 1000)
}

func (d *demo) stop(ctx context.Context) error {
	if err := errors.Join(d.decode.Stop(ctx), d.prefill.Stop(ctx)); err != nil {
		return fmt.Errorf("shutting the hosts down: %w", err)
	}
	d.closing("One transport died and another was replaced, and the cost was one request of %d.", d.requests)
	d.line("kvhaul bench   measures a transport against this machine's limit")
	d.line("kvhaul chaos   injects faults of every kind, and checks every byte and event")
	return nil
}
