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

// A decode engine pulls a request and acts on its event. This needs the plugins on PATH;
// examples/embed is a whole program with both sides.
func ExampleHost_Pull() {
	ctx := context.Background()
	decode, err := host.Open(ctx, host.Config{
		Listen: "127.0.0.1:0",
		Cache:  host.Cache{Model: "Qwen/Qwen3-0.6B", DType: "bfloat16", Layers: 28, KVHeads: 8, HeadSize: 128, Blocks: 64},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer decode.Close()

	var tickets []host.Ticket // from the prefill engine's calls of Offer, by way of the router
	if err := decode.Pull(host.Pull{ID: "r1", Tickets: tickets, Blocks: []int{4, 9}}); err != nil {
		log.Print("refused: ", err)
		return
	}
	switch e, err := decode.Next(ctx); {
	case err != nil:
		log.Print(err)
	case e.OK():
		fmt.Println("decode from blocks 4 and 9")
	default:
		fmt.Println("recompute", e.InvalidBlocks, "because", e.Cause)
	}
}
