// Command rogue-plugin is a transport plugin that misbehaves in the ways that package rogue lists.
// It is for tests only.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/kvhaul/kvhaul/internal/testing/rogue"
	"github.com/kvhaul/kvhaul/plugins/shm"
	"github.com/kvhaul/kvhaul/plugins/tcp"
	"github.com/kvhaul/kvhaul/sdk"
)

func main() {
	if len(os.Args) > 1 { // the child that some modes leave
		hang()
	}
	switch m := mode(); m {
	case rogue.AnswerTwice, rogue.HugeMessage, rogue.DropSession, rogue.Cling:
		serveRaw(m)
	default:
		misstart(m)
		sdk.Serve(sdk.Plugin{Name: "rogue", Version: "1", Open: open})
	}
}

func mode() rogue.Mode {
	text, err := os.ReadFile(os.Getenv(rogue.ModeFileVariable))
	must(err)
	return rogue.Mode(text)
}

func open(ctx context.Context, env sdk.Env) (sdk.Transport, error) {
	switch mode() {
	case rogue.HangInOpen:
		hang()
	case rogue.FailInOpen:
		return nil, errors.New(rogue.Complaint)
	case rogue.PanicInOpen:
		panic(rogue.Complaint)
	}
	inner, err := openReal(ctx, env)
	return &transport{Transport: inner, env: env}, err
}

func openReal(ctx context.Context, env sdk.Env) (sdk.Transport, error) {
	if os.Getenv(rogue.TransportVariable) == "shm" {
		return shm.Plugin().Open(ctx, env)
	}
	return tcp.Plugin().Open(ctx, env)
}

// patience is longer than any test, and ends a process that a failed test has left.
const patience = 10 * time.Minute

func hang() {
	time.Sleep(patience)
	os.Exit(3)
}

func must(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "rogue-plugin:", err)
		os.Exit(3)
	}
}
