// Embed shows a Go engine's use of the host: one request's KV cache goes from a prefill host to
// a decode host. Real engines would be two programs, with the ticket sent between them as JSON.
//
// From the repository's root:
//
//	make build && PATH="$PWD/bin:$PATH" go run ./examples/embed
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/kvhaul/kvhaul/host"
)

// With blocks outermost, each block is one stretch of the arena, which keeps this example short.
var cache = host.Cache{
	Model: "Qwen/Qwen3-0.6B", DType: "bfloat16", Layers: 28, KVHeads: 8, HeadSize: 128,
	Blocks: 32, BlockSize: 16, Order: []string{"block", "layer", "kv", "token", "head"},
}

func block(h *host.Host, n int) []byte {
	size := cache.Bytes() / cache.Blocks
	return h.Arena()[n*size : (n+1)*size]
}

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	prefill, err := host.Open(ctx, host.Config{Name: "prefill", Listen: "127.0.0.1:0", Cache: cache})
	if err != nil {
		return err
	}
	defer prefill.Close()
	decode, err := host.Open(ctx, host.Config{Name: "decode", Listen: "127.0.0.1:0", Cache: cache})
	if err != nil {
		return err
	}
	defer decode.Close()

	// The prefill engine has computed 32 tokens into its blocks 7 and 3.
	copy(block(prefill, 7), "keys and values of tokens 0 to 15")
	copy(block(prefill, 3), "keys and values of tokens 16 to 31")
	ticket, err := prefill.Offer(host.Offer{ID: "request-1", Blocks: []int{7, 3}, Tokens: 32})
	if err != nil {
		return err
	}

	// The decode engine wants them in its blocks 0 and 1, which it leaves alone until the event.
	if err := decode.Pull(host.Pull{ID: "request-1", Tickets: []host.Ticket{ticket}, Blocks: []int{0, 1}}); err != nil {
		return err
	}
	pulled, err := decode.Next(ctx)
	if err != nil {
		return err
	}
	if !pulled.OK() {
		// An engine would recompute pulled.InvalidBlocks here, and carry on.
		return fmt.Errorf("%s: %s", pulled.Code, pulled.Cause)
	}
	if !bytes.Equal(block(decode, 0), block(prefill, 7)) || !bytes.Equal(block(decode, 1), block(prefill, 3)) {
		return errors.New("the blocks differ")
	}
	fmt.Printf("pulled %d bytes over %s\n", pulled.Bytes, pulled.Transport)

	// The offer's event gives blocks 7 and 3 back to the prefill engine.
	offered, err := prefill.Next(ctx)
	if err != nil {
		return err
	}
	fmt.Printf("offer %s ended, ok: %t\n", offered.ID, offered.OK())
	return nil
}
