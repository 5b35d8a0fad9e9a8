package host_test

import (
	"context"
	"fmt"
	"log"

	"github.com/kvhaul/kvhaul/host"
)

func ExampleCache_Bytes() {
	llama := host.Cache{Model: "meta-llama/Llama-3.1-8B", DType: "bfloat16", Layers: 32, KVHeads: 8, HeadSize: 128, Blocks: 1024}
	fmt.Println(llama.Bytes()>>20, "MiB")
	// Output: 2048 MiB
}

// A prefill engine offers a request's blocks, and a decode engine pulls them into its own. The two
// would normally be separate processes. The program kvhaul-plugin-tcp must be on PATH.
func ExampleHost_Pull() {
	ctx := context.Background()
	cfg := host.Config{
		Listen:     "127.0.0.1:0",
		Cache:      host.Cache{Model: "Qwen/Qwen3-0.6B", DType: "bfloat16", Layers: 28, KVHeads: 8, HeadSize: 128, Blocks: 10},
		Transports: []host.Transport{{Name: "tcp"}},
	}
	prefill, err := host.Open(ctx, cfg)
	if err != nil {
		log.Fatal(err)
	}
	defer prefill.Close()
	decode, err := host.Open(ctx, cfg)
	if err != nil {
		log.Fatal(err)
	}
	defer decode.Close()

	// The ticket travels to the decode engine with the request, through the router.
	ticket, err := prefill.Offer(host.Offer{ID: "r1", Blocks: []int{0, 1}, Tokens: 32})
	if err != nil {
		log.Fatal(err)
	}
	if err := decode.Pull(host.Pull{ID: "r1", Tickets: []host.Ticket{ticket}, Blocks: []int{4, 9}}); err != nil {
		log.Fatal(err)
	}

	switch e, err := decode.Next(ctx); {
	case err != nil:
		log.Fatal(err)
	case e.OK():
		fmt.Println(e.ID, "pulled", e.Bytes, "bytes over", e.Transport)
	default:
		fmt.Println("recompute blocks", e.InvalidBlocks, "because", e.Cause)
	}
	// Output: r1 pulled 3670016 bytes over tcp
}
