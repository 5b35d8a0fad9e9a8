// Command planted is the plugins on which the suite is tested. The variable PLANTED names one:
// a sound transport with a single thing changed.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/kvhaul/kvhaul/sdk"
)

func main() {
	name := os.Getenv("PLANTED")
	if run, ok := programs[name]; ok {
		run()
		return
	}
	plant, ok := bugs[name]
	if !ok {
		plant, ok = quirks[name]
	}
	if !ok {
		fmt.Fprintf(os.Stderr, "nothing called %q can be planted\n", name)
		os.Exit(2)
	}
	serve(plant)
}

func serve(plant func(*transport)) {
	sdk.Serve(sdk.Plugin{Name: "planted", Version: "1", Open: func(_ context.Context, env sdk.Env) (sdk.Transport, error) {
		return open(env, plant)
	}})
}

// programs are those whose bug lies outside a transport.
var programs = map[string]func(){
	"not-a-plugin": func() { fmt.Println("hello") },
	"ignores-stdin": func() {
		never, held := must2(os.Pipe())
		defer held.Close()
		os.Stdin = never
		serve(func(*transport) {})
	},
	"helper": helper,

	"raw":               raw{}.serve,
	"raw-no-progress":   raw{noProgress: true}.serve,
	"raw-clips-plans":   raw{clipsPlans: true}.serve,
	"raw-answers-twice": raw{answersTwice: true}.serve,
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func must2[T any](a, b T, err error) (T, T) {
	check(err)
	return a, b
}
